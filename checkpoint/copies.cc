#include "shardmesh/checkpoint/copies.h"

#include <algorithm>
#include <array>

#include "shardmesh/runtime/backend.h"

namespace shardmesh::checkpoint {
namespace {

/// Indices of one dimension that are consecutive in both regions.
struct Run {
  std::int64_t from;
  std::int64_t to;
  std::int64_t size;
};

std::vector<Run> common_runs(const std::vector<Range>& from, const std::vector<Range>& to) {
  std::vector<Run> runs;
  std::int64_t from_start = 0;
  std::int64_t to_start = 0;
  for (auto a = from.begin(), b = to.begin(); a != from.end() && b != to.end();) {
    if (const Range both = intersect(*a, *b); !both.empty()) {
      const Run run{from_start + both.start - a->start, to_start + both.start - b->start,
                    both.size()};
      const bool continues = !runs.empty() && runs.back().from + runs.back().size == run.from &&
                             runs.back().to + runs.back().size == run.to;
      if (continues) {
        runs.back().size += run.size;
      } else {
        runs.push_back(run);
      }
    }
    if (a->stop <= b->stop) {
      from_start += a++->size();
    } else {
      to_start += b++->size();
    }
  }
  return runs;
}

Operand operand_of(const Region& region, std::int32_t base) {
  Operand operand{{base, 0}, region.strides};
  for (std::int64_t& stride : operand.strides) stride *= size_of(region.dtype);
  return operand;
}

template <class Copy>
auto& operand_at(Copy& copy, End end) {
  return end == End::kSource ? copy.sources[0] : copy.destinations[0];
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

Region Region::dense(ShardRanges ranges, DType dtype) {
  Dims shape(ranges.size());
  for (std::size_t d = 0; d < ranges.size(); ++d) {
    for (const Range range : ranges[d]) shape[d] += range.size();
  }
  return {std::move(ranges), dtype, dense_strides(shape)};
}

std::vector<BoxOp> copies_between(const Region& from, const Region& to) {
  std::vector<BoxOp> copies(1);
  copies[0] = {{}, {operand_of(from, 0)}, {operand_of(to, 1)}, from.dtype, to.dtype};
  for (std::size_t d = 0; d < from.ranges.size(); ++d) {
    std::vector<BoxOp> longer;
    for (const Run& run : common_runs(from.ranges[d], to.ranges[d])) {
      for (const BoxOp& shorter : copies) {
        BoxOp& copy = longer.emplace_back(shorter);
        copy.extent.push_back(run.size);
        copy.sources[0].address.offset += run.from * copy.sources[0].strides[d];
        copy.destinations[0].address.offset += run.to * copy.destinations[0].strides[d];
      }
    }
    copies = std::move(longer);
  }
  for (BoxOp& copy : copies) copy.merge_dims();
  return copies;
}

Range reach(const BoxOp& copy, End end) {
  const Operand& operand = operand_at(copy, end);
  Range bytes{operand.address.offset,
              operand.address.offset + size_of(end == End::kSource ? copy.from : copy.to)};
  for (std::size_t d = 0; d < copy.extent.size(); ++d) {
    bytes.stop += (copy.extent[d] - 1) * operand.strides[d];
  }
  return bytes;
}

void append_window(const BoxOp& copy, End end, Range window, std::vector<BoxOp>& out) {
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

void copy_on_host(std::vector<BoxOp> copies, const char* from, char* to) {
  const std::array<void*, 2> bases = {const_cast<char*>(from), to};
  backend(Memory::host()).compile(std::move(copies), bases, Pointers::kFixed)->run(bases, nullptr);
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
