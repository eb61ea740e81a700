#include "shardmesh/kernels/shard.h"

#include "shardmesh/core/fail.h"

namespace shardmesh::kernels {

ShardView ShardView::whole(const Dims& shape, DType dtype) {
  check_shape("Shard", shape, dtype);
  ShardView view{dtype, shape, dense_strides(shape), shape, ShardRanges(shape.size())};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] > 0) view.ranges[d] = {{0, shape[d]}};
  }
  return view;
}

ShardView ShardView::of(const DTensorForm& form, std::size_t component) {
  const DTensorForm::Component& part = form.components.at(component);
  return {form.dtype,
          part.form.shape,
          part.form.strides,
          form.shape,
          form.layout.shard_ranges(form.shape, part.position),
          part.misalignment == 0};
}

std::int64_t ShardView::span_bytes() const {
  return TensorForm{shape, strides}.reach().stop * size_of(dtype);
}

std::int64_t ShardView::offset(std::size_t dim) const {
  if (ranges.at(dim).size() > 1) {
    fail("offset: the shard holds {} separate ranges of dimension {}; use its ranges",
         ranges[dim].size(), dim);
  }
  return ranges[dim].empty() ? 0 : ranges[dim][0].start;
}

}  // namespace shardmesh::kernels
