#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shardmesh/device/view.h"
#include "shardmesh/plan/mosaic.h"

namespace shardmesh {

/// The source or the destination of a copy. It points at the caller's DTensor or View.
struct End {
  End() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  End(const DTensor& tensor) : tensors(&tensor, 1) {}
  End(const View& view) : tensors(view.tensors()), mosaic(view.mosaic()) {}
  // NOLINTEND(google-explicit-constructor)

  const Dims& shape() const { return mosaic ? mosaic->shape() : tensors[0].shape(); }
  DType dtype() const { return tensors[0].dtype(); }

  std::span<const DTensor> tensors;
  std::shared_ptr<const Mosaic> mosaic;  ///< Null for all of one tensor.
};

template <class Tensors>
std::vector<End> ends_of(const Tensors& tensors) {
  return {tensors.begin(), tensors.end()};
}

}  // namespace shardmesh
