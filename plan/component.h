#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "shardmesh/plan/op_series.h"
#include "shardmesh/plan/schedule.h"

namespace shardmesh {

/// Finds boxes in one local component. The tiling must outlive it.
class Component {
 public:
  Component(const Tiling& tiling, std::int64_t position, ComponentView view, DType dtype);

  /// The strides last as long as the component, and equal ones are the same object.
  OperandRef find(const Box& box, SideIndex side) {
    const std::span<const std::int64_t> origin = box.origin[side];
    std::int64_t offset = 0;
    for (std::size_t d = 0; d < origin.size(); ++d)
      offset += dims_[d].local(origin[d]) * strides_[d];
    return {{base_, offset}, box.steps.empty() ? &strides_ : strides_of(box, side)};
  }

 private:
  struct Dim {
    LocalIndices indices;
    LocalIndices::Run recent{};

    std::int64_t local(std::int64_t index) {
      if (index < recent.range.start || index >= recent.range.stop) recent = indices.around(index);
      return recent.local + index - recent.range.start;
    }
  };

  const Dims* strides_of(const Box& box, SideIndex side);

  std::int32_t base_;
  Dims strides_;  // In bytes.
  std::vector<Dim> dims_;
  std::set<Dims> box_strides_;
};

}  // namespace shardmesh
