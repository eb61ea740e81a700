#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shardmesh/device/dtensor.h"

namespace shardmesh {

class Mosaic;

#pragma GCC visibility push(default)

class Quantized;

/// Elements of some DTensors, and constants, arranged as one array; `views.h` makes them. Nothing
/// moves until it is the source or the destination of a copy. It keeps its tensors alive.
/// Immutable, cheap to copy, and safe to share between threads.
class View {
 public:
  /// All of a tensor.
  View(DTensor tensor) : first_(std::move(tensor)) {}  // NOLINT(google-explicit-constructor)
  /// All of a quantised tensor's values.
  View(const Quantized& tensor);  // NOLINT(google-explicit-constructor)
  /// Unchecked. The tensors have one dtype, and there is at least one.
  View(std::vector<DTensor> tensors, Mosaic mosaic);
  View(std::vector<Quantized> tensors, Mosaic mosaic);

  const Dims& shape() const;
  /// Quantised values are float32.
  DType dtype() const { return quantized_ ? DType::kFloat32 : first_.dtype(); }
  /// Those that it was made from, in order, whether or not any of their elements are left.
  std::span<const DTensor> tensors() const {
    return all_ ? std::span(*all_) : std::span(&first_, 1);
  }
  /// Empty, unless it was made from quantised tensors. Then `tensors` are their codes.
  std::span<const Quantized> quantized() const;
  /// Null, unless it was converted from a quantised tensor.
  const Quantized* as_quantized() const;
  /// Null for a view that was converted from a DTensor.
  const std::shared_ptr<const Mosaic>& mosaic() const { return mosaic_; }

 private:
  DTensor first_;
  std::shared_ptr<const std::vector<DTensor>> all_;
  std::shared_ptr<const std::vector<Quantized>> quantized_;
  std::shared_ptr<const Mosaic> mosaic_;
  bool is_one_quantized_ = false;
};

#pragma GCC visibility pop

}  // namespace shardmesh
