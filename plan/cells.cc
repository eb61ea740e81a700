#include "shardmesh/plan/cells.h"

#include <algorithm>
#include <compare>
#include <set>
#include <utility>

#include "shardmesh/plan/strands.h"

namespace shardmesh {
namespace {

/// A range of one dimension that lies within one piece's range of one segment, on both sides.
struct Span {
  Range range;
  std::array<std::int32_t, 2> segment;
  std::array<std::int32_t, 2> piece;  ///< The first of the twins that hold it.
};

/// Appends the spans of one dimension that `piece` of side `own` holds.
void add_spans(const Tilings& tilings, std::size_t dim, SideIndex own, std::int64_t piece,
               std::vector<Span>& spans) {
  const SideIndex other = own == kFrom ? kTo : kFrom;
  const Partition& mine = tilings[own].dims[dim];
  const Partition& theirs = tilings[other].dims[dim];
  Span span{};
  if (mine.num_pieces() == 1) spans.reserve(std::min(theirs.num_pieces(), mine.size_bound()));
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

  /// Calls `take(dimension, span)` for the cell numbered `index`.
  template <class Take>
  void get(std::int64_t index, Take take) const {
    for (std::size_t d = dims.size(); d-- > 0;) {
      const std::int64_t count = std::ssize(dims[d]);
      if (count == 1) {
        take(d, dims[d][0]);
      } else if (index < count) {
        take(d, dims[d][std::exchange(index, 0)]);
      } else {
        take(d, dims[d][index % count]);
        index /= count;
      }
    }
  }
};

struct Entry {
  struct Key {
    std::int64_t from;  // The source tile and the carried coordinates.
    std::int64_t to;
    auto operator<=>(const Key&) const = default;
  } key;
  std::size_t shard;
  std::int64_t index;
};

/// Appends an entry for each of a shard's cells, in row-major order.
void add_entries(const Tilings& tilings, const Shard& shard, std::size_t number,
                 std::vector<Entry>& entries) {
  if (shard.num_cells() == 0) return;
  // Each dimension, from the last, makes a copy of the entries so far for each of its spans.
  const std::size_t first = entries.size();
  entries.push_back({{shard.carried, 0}, number, 0});
  Entry::Key weight{tilings[kFrom].carried.size(), 1};
  for (std::size_t d = shard.dims.size(); d-- > 0;) {
    const Partition& from = tilings[kFrom].dims[d];
    const Partition& to = tilings[kTo].dims[d];
    const std::vector<Span>& spans = shard.dims[d];
    const std::size_t count = entries.size() - first;
    entries.resize(first + count * spans.size());
    for (std::size_t s = spans.size(); s-- > 0;) {
      const Span& span = spans[s];
      const Entry::Key step{
          weight.from * (span.segment[kFrom] * from.num_pieces() + span.piece[kFrom]),
          weight.to * (span.segment[kTo] * to.num_pieces() + span.piece[kTo])};
      for (std::size_t i = 0; i < count; ++i) {
        const Entry::Key inner = entries[first + i].key;
        entries[first + s * count + i] = {{inner.from + step.from, inner.to + step.to},
                                          number,
                                          static_cast<std::int64_t>(s * count + i)};
      }
    }
    weight = {weight.from * from.num_segments() * from.num_pieces(),
              weight.to * to.num_segments() * to.num_pieces()};
  }
}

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

void for_each_plain_cell(const Tilings& tilings, const Positions& positions, const VisitCell& visit,
                         const std::function<void(std::int64_t)>& expect) {
  std::vector<Shard> shards;
  for (const SideIndex side : {kFrom, kTo}) add_shards(tilings, side, positions[side], shards);

  const std::size_t rank = tilings[kFrom].dims.size();
  Dims extent(rank);
  Dims origin(rank);
  std::array places{std::vector<Place>(rank), std::vector<Place>(rank)};
  Cell cell{{extent, {origin, origin}}, {places[kFrom], places[kTo]}};
  const std::int64_t num_carried = tilings[kFrom].carried.size();
  std::vector<Entry> entries;
  std::int64_t total = 0;
  for (const Shard& shard : shards) total += shard.num_cells();
  entries.reserve(total);
  for (std::size_t s = 0; s < shards.size(); ++s) add_entries(tilings, shards[s], s, entries);
  if (expect) expect(total);

  // A rank with one device has two sorted runs: what it holds and what it needs.
  const auto less = [](const Entry& a, const Entry& b) { return a.key < b.key; };
  const auto middle = std::is_sorted_until(entries.begin(), entries.end(), less);
  if (!std::is_sorted(middle, entries.end(), less)) std::sort(middle, entries.end(), less);

  const Entry* previous = nullptr;
  for (auto a = entries.begin(), b = middle; a != middle || b != entries.end();) {
    const Entry& entry = *(a == middle || (b != entries.end() && less(*b, *a)) ? b : a)++;
    if (previous != nullptr && previous->key == entry.key) continue;
    previous = &entry;
    shards[entry.shard].get(entry.index, [&](std::size_t d, const Span& span) {
      extent[d] = span.range.size();
      origin[d] = span.range.start;
      for (const SideIndex side : {kFrom, kTo})
        places[side][d] = {span.segment[side], span.piece[side]};
    });
    cell.tile = {num_carried == 1 ? entry.key.from : entry.key.from / num_carried, entry.key.to};
    cell.carried = shards[entry.shard].carried;
    visit(cell);
  }
}

}  // namespace

std::int64_t Cell::num_elements() const {
  std::int64_t count = 1;
  for (const std::int64_t size : box.extent) count *= size;
  return count;
}

bool is_plain(const Move& move, const Tilings& tilings) {
  return !move.mapping && tilings[kFrom].is_simple() && tilings[kTo].is_simple();
}

void for_each_cell(const Move& move, const Tilings& tilings, const Positions& positions,
                   const VisitCell& visit, const std::function<void(std::int64_t)>& expect) {
  if (is_plain(move, tilings)) return for_each_plain_cell(tilings, positions, visit, expect);
  if (positions[kFrom].empty() && positions[kTo].empty()) return;
  for_each_braid(move, tilings, [&](const Braid& braid) { braid.for_each_cell(positions, visit); });
}

void for_all_cells(const Move& move, const Tilings& tilings, const VisitCell& visit) {
  if (!is_plain(move, tilings)) {
    return for_each_braid(move, tilings, [&](const Braid& braid) { braid.for_all_cells(visit); });
  }
  // One source shard at a time, which bounds the memory. A cell belongs to the turn of the first
  // device that holds it.
  const Tiling& from = tilings[kFrom];
  for (std::int64_t position = 0; position < move.from.placement.size(); ++position) {
    if (from.replicas.index_of(position) != 0 || from.pending.index_of(position) != 0) continue;
    const auto visit_own = [&](const Cell& cell) {
      for (std::size_t d = 0; d < from.dims.size(); ++d) {
        if (cell.places[kFrom][d].piece != from.dims[d].piece_of(position)) return;
      }
      visit(cell);
    };
    for_each_plain_cell(tilings, {{{position}, {}}}, visit_own, {});
  }
}

}  // namespace shardmesh
