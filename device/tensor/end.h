#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "shardmesh/device/quantized.h"
#include "shardmesh/device/view.h"
#include "shardmesh/plan/mosaic.h"

namespace shardmesh {

/// The source or the destination of a copy. It points at the caller's DTensor or View.
struct End {
  End() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  End(const DTensor& tensor) : tensors(&tensor, 1) {}
  End(const View& view)
      : tensors(view.tensors()), quantized(view.quantized()), mosaic(view.mosaic()) {}
  // NOLINTEND(google-explicit-constructor)

  const Dims& shape() const { return mosaic ? mosaic->shape() : tensors[0].shape(); }
  DType dtype() const { return quantized.empty() ? tensors[0].dtype() : DType::kFloat32; }
  /// Visits each tensor, or each plane of the quantised ones.
  template <class Visit>
  void for_each_stored(Visit visit) const {
    if (quantized.empty()) std::ranges::for_each(tensors, visit);
    for (const Quantized& tensor : quantized) std::ranges::for_each(tensor.planes(), visit);
  }

  std::span<const DTensor> tensors;
  std::span<const Quantized> quantized;  ///< As a View has them.
  std::shared_ptr<const Mosaic> mosaic;  ///< Null for all of one tensor.
};

template <class Tensors>
std::vector<End> ends_of(const Tensors& tensors) {
  return {tensors.begin(), tensors.end()};
}

}  // namespace shardmesh
