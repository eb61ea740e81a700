#include "shardmesh/plan/component.h"

namespace shardmesh {

Component::Component(const Tiling& tiling, std::int64_t position, ComponentView view, DType dtype)
    : base_(view.base), strides_(tiling.dims.size()) {
  dims_.reserve(strides_.size());
  for (const Partition& dim : tiling.dims)
    dims_.push_back({LocalIndices(dim, dim.piece_of(position))});
  std::int64_t dense = 1;
  for (std::size_t d = dims_.size(); d-- > 0;) {
    const Partition& dim = tiling.dims[d];
    strides_[d] = size_of(dtype) * (view.strides != nullptr ? (*view.strides)[d] : dense);
    if (view.strides == nullptr) dense *= dim.piece_size(dim.piece_of(position));
  }
}

const Dims* Component::strides_of(const Box& box, SideIndex side) {
  Dims strides(box.extent.size());
  for (std::size_t d = 0; d < dims_.size(); ++d) {
    const std::int64_t index = box.origin[side][d];
    const std::int64_t first = dims_[d].local(index);
    for (std::size_t k = 0; k < strides.size(); ++k) {
      const std::int64_t step = box.step(k, side, d);
      if (step != 0) strides[k] += (dims_[d].local(index + step) - first) * strides_[d];
    }
  }
  return &*box_strides_.insert(std::move(strides)).first;
}

}  // namespace shardmesh
