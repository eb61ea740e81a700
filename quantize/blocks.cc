#include "shardmesh/quantize/blocks.h"

#include <algorithm>

#include "shardmesh/core/fail.h"

namespace shardmesh::quantize {
namespace {

/// The last entry of `starts` that is `value` or less.
std::size_t entry_at(const Dims& starts, std::int64_t value) {
  return std::ranges::upper_bound(starts, value) - starts.begin() - 1;
}

}  // namespace

Ruler::Ruler(std::int64_t size, std::int64_t side, const Dims& parts) {
  for (const std::int64_t part : parts.empty() ? Dims{size} : parts) {
    if (part == 0) continue;
    const std::int64_t length = side == kWholeSide ? part : std::min(side, part);
    starts_.push_back(starts_.back() + part);
    first_blocks_.push_back(first_blocks_.back() + ceil_div(part, length));
    longest_ = std::max(longest_, length);
    one_per_part_ = one_per_part_ && length == part;
  }
}

std::int64_t Ruler::block_at(std::int64_t index) const {
  const std::int64_t within = index % size();
  const std::size_t part = entry_at(starts_, within);
  return index / size() * num_blocks() + first_blocks_[part] + (within - starts_[part]) / longest_;
}

std::int64_t Ruler::start_of(std::int64_t block) const {
  const std::int64_t within = block % num_blocks();
  const std::size_t part = entry_at(first_blocks_, within);
  return block / num_blocks() * size() + starts_[part] + (within - first_blocks_[part]) * longest_;
}

Range Ruler::inner(Range range) const {
  if (range.empty()) return {};
  const std::int64_t start = next_edge(range.start);
  return {start, std::max(start, start_of(block_at(range.stop)))};
}

std::int64_t Ruler::end_of_part(std::int64_t index) const {
  return index / size() * size() + starts_[entry_at(starts_, index % size()) + 1];
}

bool Ruler::operator==(const Ruler& other) const {
  if (size() != other.size() || num_blocks() != other.num_blocks()) return false;
  for (std::int64_t block = 0; block < num_blocks(); ++block) {
    if (start_of(block) != other.start_of(block)) return false;
  }
  return true;
}

Blocks::Blocks(const Dims& shape, const BlockShape& block, const FusedParts& parts)
    : matrices(num_elements(global_scale_shape(shape))),
      rows(shape[shape.size() - 2], block[0], parts[0]),
      columns(shape.back(), block[1], parts[1]) {}

Rects Blocks::cut_at_parts(const Rect& rect) const {
  Rects pieces;
  if (rect.empty()) return pieces;
  for (std::int64_t top = rect.rows.start; top < rect.rows.stop; top = rows.end_of_part(top)) {
    for (std::int64_t left = rect.columns.start; left < rect.columns.stop;
         left = columns.end_of_part(left)) {
      pieces.push_back(rect &
                       Rect{{top, rows.end_of_part(top)}, {left, columns.end_of_part(left)}});
    }
  }
  return pieces;
}

void check_quantized_shape(std::string_view operation, const Dims& shape,
                           const QuantizedFormat& format) {
  if (shape.size() < 2) {
    fail(
        "{}: the shape is {}, but blocks lie on the last two dimensions; give a shape of two or "
        "more",
        operation, to_string(shape));
  }
  check_shape(operation, shape, DType::kFloat32);
  for (std::size_t side = 0; side < 2; ++side) {
    const Dims& parts = format.segments[side];
    const std::size_t dim = shape.size() - 2 + side;
    std::int64_t left = shape[dim];
    for (const std::int64_t part : parts) left = part < 0 || part > left ? -1 : left - part;
    if (parts.empty() || left == 0) continue;
    fail("{}: the segments {} must be sizes that add up to {}, the size of dimension {}", operation,
         to_string(parts), shape[dim], dim);
  }
  for (const std::int64_t part :
       format.segments[1].empty() ? Dims{shape.back()} : format.segments[1]) {
    if (part % format.packing() == 0) continue;
    fail(
        "{}: {} packs two values into a byte, so {} columns would end inside one; give an even "
        "number",
        operation, name(format.kind), part);
  }
}

Dims codes_shape(const Dims& shape, const QuantizedFormat& format) {
  Dims codes = shape;
  codes.back() /= format.packing();
  return codes;
}

Dims scales_shape(const Dims& shape, const QuantizedFormat& format) {
  const Stack stack = Blocks(shape, format.block, format.segments).scales();
  Dims scales = global_scale_shape(shape);
  scales.insert(scales.end(), {stack.rows, stack.columns});
  return scales;
}

}  // namespace shardmesh::quantize
