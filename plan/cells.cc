#include "shardmesh/plan/cells.h"

#include <algorithm>
#include <compare>
#include <set>

namespace shardmesh {
namespace {

/// Appends the spans of one dimension that `piece` of side `own` holds.
void add_spans(const Tilings& tilings, std::size_t dim, SideIndex own, std::int64_t piece,
               std::vector<Span>& spans) {
  const SideIndex other = own == kFrom ? kTo : kFrom;
  const Partition& mine = tilings[own].dims[dim];
  const Partition& theirs = tilings[other].dims[dim];
  Span span{};
  for (std::int64_t s = 0; s < mine.num_segments(); ++s) {
    const Range held = mine.range(s, piece);
    span.segment[own] = static_cast<std::int32_t>(s);
    span.piece[own] = static_cast<std::int32_t>(mine.twins(s, piece).start);
    std::int64_t segment = -1;
    std::int64_t next = 0;
    for (std::int64_t at = held.start; at < held.stop; at = span.range.stop) {
      // The next piece usually continues where the last one stopped; otherwise search.
      Range range;
      if (segment >= 0 && next < theirs.num_pieces()) range = theirs.range(segment, next);
      if (range.empty()) {
        segment = theirs.segment_at(at);
        next = theirs.piece_at(segment, at);
        range = theirs.range(segment, next);
      }
      span.range = intersect(held, range);
      span.segment[other] = static_cast<std::int32_t>(segment);
      span.piece[other] = static_cast<std::int32_t>(next);
      spans.push_back(span);
      next = theirs.twins(segment, next).stop;
    }
  }
}

/// The cells of one shard: the product of its dimensions' spans.
struct Shard {
  std::vector<std::vector<Span>> dims;
  std::int64_t carried = 0;

  std::int64_t num_cells() const {
    std::int64_t cells = 1;
    for (const auto& spans : dims) cells *= std::ssize(spans);
    return cells;
  }

  /// Writes the spans of the cell numbered `index`.
  void get(std::int64_t index, std::vector<Span>& out) const {
    for (std::size_t d = dims.size(); d-- > 0;) {
      const std::int64_t count = std::ssize(dims[d]);
      if (index < count) {
        out[d] = dims[d][index];
        index = 0;
      } else {
        out[d] = dims[d][index % count];
        index /= count;
      }
    }
  }
};

std::array<std::int64_t, 2> tiles_of(const Tilings& tilings, const std::vector<Span>& spans) {
  std::array<std::int64_t, 2> tile = {0, 0};
  for (const SideIndex side : {kFrom, kTo}) {
    for (std::size_t d = 0; d < spans.size(); ++d) {
      const Partition& dim = tilings[side].dims[d];
      tile[side] = (tile[side] * dim.num_segments() + spans[d].segment[side]) * dim.num_pieces() +
                   spans[d].piece[side];
    }
  }
  return tile;
}

struct Entry {
  struct Key {
    std::int64_t from;  // The source tile and the carried coordinates.
    std::int64_t to;
    auto operator<=>(const Key&) const = default;
  } key;
  std::size_t shard;
  std::int64_t index;
};

/// The distinct shards of some positions; replicas hold the same cells.
void add_shards(const Tilings& tilings, SideIndex side, const std::vector<std::int64_t>& positions,
                std::vector<Shard>& shards) {
  const Tiling& tiling = tilings[side];
  std::set<std::int64_t> seen;
  for (const std::int64_t position : positions) {
    Shard shard{.carried = tiling.carried.index_of(position)};
    std::int64_t identity = shard.carried;
    for (const Partition& dim : tiling.dims) {
      identity = identity * dim.num_pieces() + dim.piece_of(position);
    }
    if (!seen.insert(identity).second) continue;
    shard.dims.resize(tiling.dims.size());
    for (std::size_t d = 0; d < tiling.dims.size(); ++d) {
      add_spans(tilings, d, side, tiling.dims[d].piece_of(position), shard.dims[d]);
    }
    shards.push_back(std::move(shard));
  }
}

}  // namespace

std::int64_t Cell::num_elements() const {
  std::int64_t count = 1;
  for (const Span& span : spans) count *= span.range.size();
  return count;
}

void for_each_cell(const Tilings& tilings,
                   const std::array<std::vector<std::int64_t>, 2>& positions,
                   const std::function<void(const Cell&)>& visit) {
  std::vector<Shard> shards;
  for (const SideIndex side : {kFrom, kTo}) add_shards(tilings, side, positions[side], shards);

  std::vector<Span> spans(tilings[kFrom].dims.size());
  const std::int64_t num_carried = tilings[kFrom].carried.size();
  std::vector<Entry> entries;
  std::int64_t total = 0;
  for (const Shard& shard : shards) total += shard.num_cells();
  entries.reserve(total);
  for (std::size_t s = 0; s < shards.size(); ++s) {
    for (std::int64_t i = 0, cells = shards[s].num_cells(); i < cells; ++i) {
      shards[s].get(i, spans);
      const auto tile = tiles_of(tilings, spans);
      entries.push_back({{tile[kFrom] * num_carried + shards[s].carried, tile[kTo]}, s, i});
    }
  }

  // A rank with one device has two sorted runs: what it holds and what it needs.
  const auto less = [](const Entry& a, const Entry& b) { return a.key < b.key; };
  const auto middle = std::is_sorted_until(entries.begin(), entries.end(), less);
  if (!std::is_sorted(middle, entries.end(), less)) std::sort(middle, entries.end(), less);
  std::inplace_merge(entries.begin(), middle, entries.end(), less);

  const Entry* previous = nullptr;
  for (const Entry& entry : entries) {
    if (previous != nullptr && previous->key == entry.key) continue;
    previous = &entry;
    shards[entry.shard].get(entry.index, spans);
    visit({spans, tiles_of(tilings, spans), shards[entry.shard].carried});
  }
}

}  // namespace shardmesh
