#include "shardmesh/layout/partition.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"

namespace shardmesh {
namespace {

constexpr std::size_t kFewSegments = 8;

/// Chunk `k` of `whole` cut into `parts` ceil-sized chunks.
Range chunk(Range whole, std::int64_t parts, std::int64_t k) {
  const std::int64_t size = ceil_div(whole.size(), parts);
  return {std::min(whole.start + k * size, whole.stop),
          std::min(whole.start + (k + 1) * size, whole.stop)};
}

}  // namespace

Partition::Partition(const Mesh& mesh, const Split& split, std::int64_t size)
    : axes_(mesh, split.axes),
      pieces_(axes_.size()),
      rule_(split.rule > SplitRule::kBalanced ? SplitRule::kFlat : split.rule),
      repeat_(split.repeat),
      many_(split.segments.size() > kFewSegments || !split.ranges.empty()) {
  if (!split.sizes.empty() || !split.ranges.empty()) {
    piece_starts_.push_back(0);
    piece_starts_.insert(piece_starts_.end(), split.sizes.begin(), split.sizes.end());
  }
  std::vector<Segment> pending;
  for (std::size_t piece = 0; piece < split.ranges.size(); ++piece) {
    std::int64_t& held = piece_starts_.emplace_back();
    for (const Range range : split.ranges[piece]) {
      pending.push_back({range, 1, static_cast<std::int32_t>(piece)});
      held += range.size();
    }
  }
  std::partial_sum(piece_starts_.begin(), piece_starts_.end(), piece_starts_.begin());
  std::ranges::sort(pending, {}, [](const Segment& s) { return s.range.start; });

  std::int64_t at = 0;
  for (std::size_t s = 0; s < split.segments.size(); at += split.segments[s++]) {
    add_part({at, at + split.segments[s]}, split.block_of(s), split.rule, pending);
  }
  if (split.segments.empty() && pending.empty()) {
    add_part({0, size}, split.block, split.rule, pending);
  }
  add_cycles(pending);
  if (many_ && piece_starts_.empty()) count_kinds();
}

void Partition::add_part(Range part, std::int64_t block, SplitRule rule,
                         std::vector<Segment>& pending) {
  if (rule == SplitRule::kZigzag && pieces_ > 1) {
    const std::int64_t middle = part.start + part.size() / 2;
    pending.push_back({{part.start, middle}});
    pending.push_back({{middle, part.stop}, 1, kReversed});
    return;
  }
  const std::int64_t turns = part.size() / block / pieces_;
  if (rule == SplitRule::kCyclic && pieces_ > 1 && turns > 0) {
    const Segment turn{{part.start, part.start + block * pieces_}, block};
    if (turns == 1) {
      pending.push_back(turn);
    } else {
      add_cycles(pending);
      add_cycle(&turn, 1, turns);
    }
    part.start += turns * turn.range.size();
    if (part.empty()) return;
  }
  pending.push_back({part, block});
}

// A pattern is taken to end where a segment like its first comes again.
void Partition::add_cycles(std::vector<Segment>& pending) {
  const std::int64_t count = std::ssize(pending);
  const auto kind = [&](std::int64_t s) {
    return std::tuple(pending[s].range.size(), pending[s].block, pending[s].holder);
  };
  Dims again(many_ ? count : 0, count);
  std::map<decltype(kind(0)), std::int64_t> latest;
  for (std::int64_t s = std::ssize(again); s-- > 0;) {
    again[s] = std::exchange(latest.try_emplace(kind(s), count).first->second, s);
  }
  std::int64_t done = 0;
  for (std::int64_t s = 0; many_ && s < count;) {
    const std::int64_t length = again[s] - s;
    std::int64_t same = 0;
    while (again[s] + same < count && kind(s + same) == kind(again[s] + same)) ++same;
    const std::int64_t turns = 1 + same / length;
    if (turns < 3 || pending[s].range.empty()) {
      s += 1 + same / 2;
      continue;
    }
    add_cycle(pending.data() + done, s - done, 1);
    add_cycle(pending.data() + s, length, turns);
    done = s += length * turns;
  }
  add_cycle(pending.data() + done, count - done, 1);
  pending.clear();
}

void Partition::add_cycle(const Segment* first, std::int64_t count, std::int64_t turns) {
  if (count == 0) return;
  for (const Segment& segment : std::span(first, count)) {
    segments_.emplace_back(segment).cycle = static_cast<std::int32_t>(cycles_.size());
    simple_ = simple_ && turns == 1 && segment.holder == kByRule;
  }
  const std::int64_t start = first->range.start;
  cycles_.push_back({start,
                     segments_.back().range.stop - start,
                     turns,
                     {num_segments() - count, num_segments()}});
}

void Partition::count_kinds() {
  std::map<std::tuple<std::int64_t, std::int64_t, std::int32_t>, std::size_t> known;
  for (std::int64_t s = 0; s < num_segments(); ++s) {
    const Segment& segment = segments_[s];
    const auto [found, added] =
        known.try_emplace({segment.range.size(), segment.block, segment.holder}, kinds_.size());
    if (added) kinds_.emplace_back(s, 0);
    kinds_[found->second].second += cycle_of(s).turns;
  }
}

std::int64_t Partition::num_blocks(std::int64_t s) const {
  const Segment& segment = segments_[s];
  return segment.block == 1 ? segment.range.size() : ceil_div(segment.range.size(), segment.block);
}

Range Partition::block_range(std::int64_t blocks, std::int64_t piece) const {
  if (repeats(blocks)) {
    const std::int64_t block = piece * blocks / pieces_;
    return {block, block + 1};
  }
  if (rule_ == SplitRule::kBalanced) {
    const std::int64_t base = blocks / pieces_;
    const std::int64_t extra = blocks % pieces_;
    const std::int64_t start = piece * base + std::min(piece, extra);
    return {start, start + base + (piece < extra ? 1 : 0)};
  }
  Range range{0, blocks};
  if (rule_ == SplitRule::kFlat || axes_.axes().size() == 1) return chunk(range, pieces_, piece);
  std::int64_t below = pieces_;
  for (const AxisSet::Axis& axis : axes_.axes()) {
    below /= axis.size;
    range = chunk(range, axis.size, piece / below);
    piece %= below;
  }
  return range;
}

Range Partition::range(std::int64_t s, std::int64_t piece) const {
  const auto& [whole, block, holder, cycle] = segments_[s];
  if (pieces_ == 1 || holder == piece) return whole;
  if (holder >= 0) return {whole.start, whole.start};
  if (!piece_starts_.empty()) return {piece_starts_[piece], piece_starts_[piece + 1]};
  const Range blocks = block_range(num_blocks(s), holder == kByRule ? piece : pieces_ - 1 - piece);
  return {std::min(whole.start + blocks.start * block, whole.stop),
          std::min(whole.start + blocks.stop * block, whole.stop)};
}

std::int64_t Partition::piece_size(std::int64_t piece) const {
  if (!piece_starts_.empty()) return piece_starts_[piece + 1] - piece_starts_[piece];
  std::int64_t size = 0;
  for (const auto& [s, count] : kinds_) size += count * range(s, piece).size();
  for (std::int64_t s = 0; kinds_.empty() && s < num_segments(); ++s) {
    size += cycle_of(s).turns * range(s, piece).size();
  }
  return size;
}

std::int64_t Partition::size_bound() const {
  // Under every rule no piece is larger than the first.
  std::int64_t bound = piece_size(0);
  for (std::size_t k = 1; k < piece_starts_.size(); ++k) {
    bound = std::max(bound, piece_starts_[k] - piece_starts_[k - 1]);
  }
  return bound;
}

std::vector<Range> Partition::ranges(std::int64_t piece, bool own) const {
  std::vector<Range> merged;
  std::vector<Range> turn;
  for (const Cycle& cycle : cycles_) {
    turn.clear();
    for (std::int64_t s = cycle.segments.start; s < cycle.segments.stop; ++s) {
      const Range held = range(s, piece);
      if (!held.empty() && (!own || twins(s, piece).start == piece)) turn.push_back(held);
    }
    if (cycle.turns > limits::kListedRanges && !turn.empty()) {
      fail(
          "a shard has {} ranges of one dimension, and at most {} can be listed; use larger blocks",
          cycle.turns, limits::kListedRanges);
    }
    for (std::int64_t t = 0; t < cycle.turns && !turn.empty(); ++t) {
      for (const Range held : turn) {
        const std::int64_t start = held.start + t * cycle.period;
        if (merged.empty() || merged.back().stop != start) merged.push_back({start, start});
        merged.back().stop += held.size();
      }
    }
  }
  return merged;
}

std::int64_t Partition::segment_at(std::int64_t index) const {
  if (segments_.size() == 1) return 0;
  const Cycle& cycle = *(std::ranges::upper_bound(cycles_, index, {}, &Cycle::start) - 1);
  if (cycle.turns > 1) index = cycle.start + (index - cycle.start) % cycle.period;
  const auto start = [](const Segment& segment) { return segment.range.start; };
  return std::ranges::upper_bound(segments_, index, {}, start) - segments_.begin() - 1;
}

std::int64_t Partition::piece_at(std::int64_t s, std::int64_t index) const {
  const std::int32_t holder = segments_[s].holder;
  if (holder >= 0) return holder;
  const auto nth = [&](std::int64_t k) { return holder == kByRule ? k : pieces_ - 1 - k; };
  std::int64_t low = 0;
  for (std::int64_t high = pieces_ - 1; low < high;) {
    const std::int64_t middle = (low + high) / 2;
    if (range(s, nth(middle)).stop > index) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return nth(low);
}

Partition::Spot Partition::find(std::int64_t index) const {
  const std::int64_t s = segment_at(index);
  const Cycle& cycle = cycle_of(s);
  const std::int64_t shift = (index - cycle.start) / cycle.period * cycle.period;
  const std::int64_t piece = piece_at(s, index - shift);
  const Range held = range(s, piece);
  return {{held.start + shift, held.stop + shift}, s, piece};
}

Range Partition::twins(std::int64_t s, std::int64_t piece) const {
  if (!repeat_ || !repeats(num_blocks(s))) return {piece, piece + 1};
  const std::int64_t blocks = num_blocks(s);
  const std::int64_t block = piece * blocks / pieces_;
  return {ceil_div(block * pieces_, blocks), ceil_div((block + 1) * pieces_, blocks)};
}

LocalIndices::LocalIndices(const Partition& partition, std::int64_t piece)
    : partition_(&partition), piece_(piece) {
  if (partition.is_simple() && partition.num_segments() == 1) return;
  std::int64_t local = 0;
  for (const Partition::Cycle& cycle : partition.cycles()) {
    std::int64_t period = 0;
    for (std::int64_t s = cycle.segments.start; s < cycle.segments.stop; ++s) {
      places_.emplace_back(local + period, 0);
      period += partition.range(s, piece).size();
    }
    for (auto& place : std::span(places_).last(cycle.segments.size())) place.second = period;
    local += period * cycle.turns;
  }
}

LocalIndices::Run LocalIndices::around(std::int64_t index) const {
  if (places_.empty()) return {partition_->range(0, piece_), 0};
  const std::int64_t s = partition_->segment_at(index);
  const Partition::Cycle& cycle = partition_->cycle_of(s);
  const std::int64_t turn = (index - cycle.start) / cycle.period;
  const Range held = partition_->range(s, piece_);
  return {{held.start + turn * cycle.period, held.stop + turn * cycle.period},
          places_[s].first + turn * places_[s].second};
}

}  // namespace shardmesh
