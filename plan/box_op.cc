#include "shardmesh/plan/box_op.h"

#include <algorithm>
#include <numeric>

namespace shardmesh {
namespace {

/// `part` counts the elements of the dimensions from `dim` on; earlier ones have extent 1.
void append_from(BoxOp op, std::size_t dim, Range part, std::vector<BoxOp>& out) {
  const std::int64_t row = num_elements(op.extent) / op.extent[dim];
  const auto within_row = [&](std::int64_t index) {
    const Range inside = intersect(part, {index * row, (index + 1) * row});
    BoxOp edge = op;
    edge.narrow(dim, {index, index + 1});
    append_from(std::move(edge), dim + 1, {inside.start - index * row, inside.stop - index * row},
                out);
  };
  const Range whole_rows{ceil_div(part.start, row), part.stop / row};
  if (part.start % row != 0) within_row(part.start / row);
  if (part.stop % row != 0 && whole_rows.stop >= whole_rows.start) within_row(whole_rows.stop);
  if (!whole_rows.empty()) {
    op.narrow(dim, whole_rows);
    op.merge_dims();
    out.push_back(std::move(op));
  }
}

}  // namespace

bool BoxOp::has_dense_rows() const {
  const auto dense = [](const std::vector<Operand>& operands, DType dtype) {
    return std::all_of(operands.begin(), operands.end(),
                       [&](const Operand& o) { return o.strides.back() == size_of(dtype); });
  };
  return dense(sources, from) && dense(destinations, to);
}

void BoxOp::merge_dims() {
  std::size_t kept = 0;
  for (std::size_t d = 0; d < extent.size(); ++d) {
    if (extent[d] == 1) continue;
    bool merges = kept > 0;
    for_each_operand([&](const Operand& operand) {
      merges = merges && operand.strides[kept - 1] == operand.strides[d] * extent[d];
    });
    const std::size_t target = merges ? kept - 1 : kept++;
    extent[target] = merges ? extent[target] * extent[d] : extent[d];
    for_each_operand([&](Operand& operand) { operand.strides[target] = operand.strides[d]; });
  }
  extent.resize(kept);
  for_each_operand([&](Operand& operand) { operand.strides.resize(kept); });
  if (kept == 0) {
    extent = {1};
    for (Operand& operand : sources) operand.strides = {size_of(from)};
    for (Operand& operand : destinations) operand.strides = {size_of(to)};
  }
}

void BoxOp::sort_dims() {
  const Dims& strides = destinations[0].strides;
  const auto outer = [](std::int64_t a, std::int64_t b) { return std::abs(a) > std::abs(b); };
  if (!std::is_sorted(strides.begin(), strides.end(), outer)) {
    std::vector<std::size_t> order(extent.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](std::size_t a, std::size_t b) { return outer(strides[a], strides[b]); });
    const auto permute = [&](Dims& dims) {
      const Dims before = dims;
      for (std::size_t d = 0; d < order.size(); ++d) dims[d] = before[order[d]];
    };
    permute(extent);
    for_each_operand([&](Operand& operand) { permute(operand.strides); });
  }
  merge_dims();
}

void BoxOp::narrow(std::size_t dim, Range range) {
  extent[dim] = range.size();
  for_each_operand(
      [&](Operand& operand) { operand.address.offset += range.start * operand.strides[dim]; });
}

Operand dense_operand(Address address, const Dims& extent, DType dtype) {
  Operand operand{address, dense_strides(extent)};
  for (std::int64_t& stride : operand.strides) stride *= size_of(dtype);
  return operand;
}

void append_part(BoxOp op, Range part, std::vector<BoxOp>& out) {
  if (part.empty()) return;
  op.merge_dims();
  append_from(std::move(op), 0, part, out);
}

std::optional<Address> contiguous_part(const Dims& extent, Address address, const Dims& strides,
                                       DType dtype, Range part) {
  // The innermost dimensions that are dense make a run, and the part must lie within one.
  const std::int64_t size = size_of(dtype);
  std::int64_t run = 1;
  std::size_t d = extent.size();
  for (; d > 0 && (extent[d - 1] == 1 || strides[d - 1] == run * size); --d) run *= extent[d - 1];
  std::int64_t index = part.start < run ? 0 : part.start / run;
  if (part.stop > (index + 1) * run) return std::nullopt;
  address.offset += (part.start - index * run) * size;
  while (index > 0) {
    --d;
    address.offset += index % extent[d] * strides[d];
    index /= extent[d];
  }
  return address;
}

}  // namespace shardmesh
