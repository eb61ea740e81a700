#include "shardmesh/checkpoint/copies.h"

#include <algorithm>
#include <array>

#include "shardmesh/runtime/backend.h"

namespace shardmesh::checkpoint {
namespace {

/// The indices of one dimension that both have, by their offsets in each.
Regions common_runs(const std::vector<Range>& from, const std::vector<Range>& to) {
  Regions runs;
  std::int64_t from_start = 0;
  std::int64_t to_start = 0;
  for (auto a = from.begin(), b = to.begin(); a != from.end() && b != to.end();) {
    if (const Range both = intersect(*a, *b); !both.empty()) {
      const std::int64_t in_from = from_start + both.start - a->start;
      const std::int64_t in_to = to_start + both.start - b->start;
      if (!runs.empty() && runs.back().from_reach().stop == in_from &&
          runs.back().to_reach().stop == in_to) {
        runs.back().axes[0].size += both.size();
      } else {
        runs.push_back(Region::run(in_from, in_to, both.size()));
      }
    }
    if (a->stop <= b->stop) {
      from_start += a++->size();
    } else {
      to_start += b++->size();
    }
  }
  return fold(runs);
}

/// Adds the axes of a region, whose steps count in these bytes, to a copy.
void extend(BoxOp& copy, const Region& region, std::int64_t from_bytes, std::int64_t to_bytes) {
  copy.sources[0].address.offset += region.from * from_bytes;
  copy.destinations[0].address.offset += region.to * to_bytes;
  for (const Region::Axis& axis : region.axes) {
    copy.extent.push_back(axis.size);
    copy.sources[0].strides.push_back(axis.from * from_bytes);
    copy.destinations[0].strides.push_back(axis.to * to_bytes);
  }
}

BoxOp first_element(DType from, DType to) { return {{}, {{{0, 0}}}, {{{1, 0}}}, from, to}; }

template <class Copy>
auto& operand_at(Copy& copy, CopyEnd end) {
  return end == CopyEnd::kSource ? copy.sources[0] : copy.destinations[0];
}

/// How many of the box's elements lie before `byte`. Their addresses ascend in row-major order.
std::int64_t elements_before(const Dims& extent, const Operand& operand, std::int64_t byte) {
  std::int64_t left = byte - operand.address.offset;
  std::int64_t count = 0;
  std::int64_t inner = num_elements(extent);
  for (std::size_t d = 0; d < extent.size() && left > 0; ++d) {
    const std::int64_t steps = left / operand.strides[d];
    if (steps >= extent[d]) return count + inner;
    inner /= extent[d];
    count += steps * inner;
    left -= steps * operand.strides[d];
  }
  return left > 0 ? count + 1 : count;
}

}  // namespace

Portion Portion::dense(ShardRanges ranges, DType dtype) {
  Dims shape(ranges.size());
  for (std::size_t d = 0; d < ranges.size(); ++d) {
    for (const Range range : ranges[d]) shape[d] += range.size();
  }
  return {std::move(ranges), dtype, dense_strides(shape)};
}

std::vector<BoxOp> copies_between(const Portion& from, const Portion& to) {
  std::vector<BoxOp> copies = {first_element(from.dtype, to.dtype)};
  for (std::size_t d = 0; d < from.ranges.size(); ++d) {
    std::vector<BoxOp> longer;
    for (const Region& run : common_runs(from.ranges[d], to.ranges[d])) {
      for (const BoxOp& shorter : copies) {
        extend(longer.emplace_back(shorter), run, from.strides[d] * size_of(from.dtype),
               to.strides[d] * size_of(to.dtype));
      }
    }
    copies = std::move(longer);
  }
  for (BoxOp& copy : copies) copy.merge_dims();
  return copies;
}

Regions regions_of(const ShardRanges& ranges, const Dims& shape) {
  std::vector<Regions> dims;
  dims.reserve(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d)
    dims.push_back(common_runs({{0, shape[d]}}, ranges[d]));
  return combine(dims, dense_strides(shape), Portion::dense(ranges, DType::kUInt8).strides);
}

BoxOp copy_of(const Region& region, DType from, DType to) {
  BoxOp copy = first_element(from, to);
  extend(copy, region, size_of(from), size_of(to));
  copy.merge_dims();
  return copy;
}

Range reach(const BoxOp& copy, CopyEnd end) {
  const Operand& operand = operand_at(copy, end);
  Range bytes{operand.address.offset,
              operand.address.offset + size_of(end == CopyEnd::kSource ? copy.from : copy.to)};
  for (std::size_t d = 0; d < copy.extent.size(); ++d) {
    bytes.stop += (copy.extent[d] - 1) * operand.strides[d];
  }
  return bytes;
}

void append_window(const BoxOp& copy, CopyEnd end, Range window, std::vector<BoxOp>& out) {
  const Operand& operand = operand_at(copy, end);
  const Range elements{elements_before(copy.extent, operand, window.start),
                       elements_before(copy.extent, operand, window.stop)};
  if (elements.empty()) return;
  const std::size_t first = out.size();
  append_part(copy, elements, out);
  for (std::size_t i = first; i < out.size(); ++i) {
    out[i].merge_dims();
    operand_at(out[i], end).address.offset -= window.start;
  }
}

bool is_one_run(const std::vector<BoxOp>& copies) {
  return copies.size() == 1 && copies[0].is_plain_copy() && copies[0].extent.size() == 1 &&
         copies[0].has_dense_rows();
}

void copy_on_host(std::vector<BoxOp> copies, std::span<void* const> bases) {
  backend(Memory::host()).compile(std::move(copies), bases, Pointers::kFixed)->run(bases, nullptr);
}

void copy_on_host(std::vector<BoxOp> copies, const char* from, char* to) {
  copy_on_host(std::move(copies), std::array<void*, 2>{const_cast<char*>(from), to});
}

ShardFinder::ShardFinder(const StoredTensor& tensor) : tensor_(tensor) {
  for (const Pieces& pieces : tensor.grid) {
    std::vector<Span>& spans = spans_.emplace_back();
    for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
      for (const Range range : pieces[piece]) spans.push_back({range, piece});
    }
    std::sort(spans.begin(), spans.end(),
              [](const Span& a, const Span& b) { return a.range.start < b.range.start; });
  }
}

std::vector<std::size_t> ShardFinder::find(const ShardRanges& wanted) const {
  std::vector<std::size_t> shards = {0};
  for (std::size_t d = 0; d < spans_.size(); ++d) {
    std::vector<std::size_t> pieces;
    for (const Range range : wanted[d]) {
      auto span = std::partition_point(spans_[d].begin(), spans_[d].end(),
                                       [&](const Span& s) { return s.range.stop <= range.start; });
      for (; span != spans_[d].end() && span->range.start < range.stop; ++span) {
        pieces.push_back(span->piece);
      }
    }
    std::sort(pieces.begin(), pieces.end());
    pieces.erase(std::unique(pieces.begin(), pieces.end()), pieces.end());
    std::vector<std::size_t> longer;
    for (const std::size_t shard : shards) {
      for (const std::size_t piece : pieces)
        longer.push_back(shard * tensor_.grid[d].size() + piece);
    }
    shards = std::move(longer);
  }
  return shards;
}

}  // namespace shardmesh::checkpoint
