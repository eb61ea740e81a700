#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shardmesh/device/dtensor.h"

namespace shardmesh {

class Mosaic;

/// Elements of some DTensors, and constants, arranged as one array; `views.h` makes them. Nothing
/// moves until it is the source or the destination of a copy. It keeps its tensors alive.
/// Immutable, cheap to copy, and safe to share between threads.
class View {
 public:
  /// All of a tensor.
  View(DTensor tensor) : first_(std::move(tensor)) {}  // NOLINT(google-explicit-constructor)
  /// Unchecked. The tensors have one dtype, and there is at least one.
  View(std::vector<DTensor> tensors, Mosaic mosaic);

  const Dims& shape() const;
  DType dtype() const { return first_.dtype(); }
  /// Those that it was made from, in order, whether or not any of their elements are left.
  std::span<const DTensor> tensors() const {
    return all_ ? std::span(*all_) : std::span(&first_, 1);
  }
  /// Null for a view that was converted from a DTensor.
  const std::shared_ptr<const Mosaic>& mosaic() const { return mosaic_; }

 private:
  DTensor first_;
  std::shared_ptr<const std::vector<DTensor>> all_;
  std::shared_ptr<const Mosaic> mosaic_;
};

}  // namespace shardmesh
