#include "shardmesh/plan/cells.h"

#include <algorithm>
#include <set>
#include <utility>

#include "shardmesh/core/reserve.h"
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
  if (mine.num_pieces() == 1)
    reserve_to_fill(spans, std::min(theirs.num_pieces(), mine.size_bound()));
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
  SideIndex side;
  std::int64_t carried = 0;
  std::vector<std::vector<Span>> dims;

  std::int64_t num_cells() const {
    std::int64_t cells = 1;
    for (const auto& spans : dims) cells *= std::ssize(spans);
    return cells;
  }
};

/// Goes through the cells of some shards in the order of their tiles, each cell once.
///
/// Within one of a shard's own segments in every dimension, row-major order is that order. So it
/// keeps an odometer for each such *run*, and merges them. No list of the cells is ever made.
class CellMerger {
 public:
  CellMerger(const Tilings& tilings, const std::vector<Shard>& shards)
      : rank_(tilings[kFrom].dims.size()),
        num_carried_(tilings[kFrom].carried.size()),
        pieces_(rank_),
        weights_(rank_) {
    Tiles weight = {1, 1};
    for (std::size_t d = rank_; d-- > 0;) {
      weights_[d] = weight;
      for (const SideIndex side : {kFrom, kTo}) {
        pieces_[d][side] = tilings[side].dims[d].num_pieces();
        weight[side] *= pieces_[d][side] * tilings[side].dims[d].num_segments();
      }
    }
    std::vector<Wheel> wheels;
    for (const Shard& shard : shards) add_runs(shard, wheels);
    std::ranges::make_heap(runs_, std::greater(), &Run::key);
  }

  void for_each(const VisitCell& visit) {
    Dims extent(rank_);
    Dims origin(rank_);
    std::array places{std::vector<Place>(rank_), std::vector<Place>(rank_)};
    Cell cell{{extent, {origin, origin}}, {places[kFrom], places[kTo]}};
    for (Key previous = {-1, -1}; !runs_.empty();) {
      std::ranges::pop_heap(runs_, std::greater(), &Run::key);
      Run& run = runs_.back();
      const Key rival = runs_.size() > 1 ? runs_[0].key : Key{INT64_MAX, INT64_MAX};
      bool more = true;
      for (; more && run.key <= rival; more = advance(run)) {
        if (std::exchange(previous, run.key) == run.key) continue;
        for (std::size_t d = 0; d < rank_; ++d) {
          const Span& span = *wheels_[run.first_wheel + d].at;
          extent[d] = span.range.size();
          origin[d] = span.range.start;
          for (const SideIndex side : {kFrom, kTo})
            places[side][d] = {span.segment[side], span.piece[side]};
        }
        cell.tile = run.tiles;
        cell.carried = run.carried;
        visit(cell);
      }
      if (more) {
        std::ranges::push_heap(runs_, std::greater(), &Run::key);
      } else {
        runs_.pop_back();
      }
    }
  }

 private:
  using Tiles = std::array<std::int64_t, 2>;
  /// The source tile with the carried coordinates, and the destination tile.
  using Key = std::pair<std::int64_t, std::int64_t>;

  struct Wheel {
    const Span* first;
    const Span* end;
    const Span* at;
  };
  struct Run {
    std::size_t first_wheel;
    std::int64_t carried;
    Tiles tiles;
    Key key;
  };

  /// `wheels` has those of the dimensions so far.
  void add_runs(const Shard& shard, std::vector<Wheel>& wheels) {
    if (wheels.size() == rank_) {
      runs_.push_back({wheels_.size(), shard.carried});
      wheels_.insert(wheels_.end(), wheels.begin(), wheels.end());
      return locate(runs_.back());
    }
    const std::vector<Span>& spans = shard.dims[wheels.size()];
    for (const Span *first = spans.data(), *last = first + spans.size(); first != last;) {
      const Span* end = std::partition_point(first, last, [&](const Span& span) {
        return span.segment[shard.side] == first->segment[shard.side];
      });
      wheels.push_back({first, end, first});
      add_runs(shard, wheels);
      wheels.pop_back();
      first = end;
    }
  }

  void locate(Run& run) const {
    Tiles tiles = {0, 0};
    for (std::size_t d = 0; d < rank_; ++d) {
      const Span& span = *wheels_[run.first_wheel + d].at;
      for (const SideIndex side : {kFrom, kTo})
        tiles[side] +=
            weights_[d][side] * (span.segment[side] * pieces_[d][side] + span.piece[side]);
    }
    run.tiles = tiles;
    run.key = {tiles[kFrom] * num_carried_ + run.carried, tiles[kTo]};
  }

  /// False at the run's end.
  bool advance(Run& run) {
    for (std::size_t d = rank_; d-- > 0;) {
      Wheel& wheel = wheels_[run.first_wheel + d];
      if (++wheel.at != wheel.end) {
        locate(run);
        return true;
      }
      wheel.at = wheel.first;
    }
    return false;
  }

  std::size_t rank_;
  std::int64_t num_carried_;
  std::vector<Tiles> pieces_;   // By dimension.
  std::vector<Tiles> weights_;  // What a dimension's next piece adds to the tiles' numbers.
  std::vector<Wheel> wheels_;
  std::vector<Run> runs_;  // A heap, with the least key first.
};

/// The distinct shards of some positions; replicas hold the same cells.
void add_shards(const Tilings& tilings, SideIndex side, const std::vector<std::int64_t>& positions,
                std::vector<Shard>& shards) {
  const Tiling& tiling = tilings[side];
  std::set<std::int64_t> seen;
  for (const std::int64_t position : positions) {
    Shard shard{.side = side, .carried = tiling.carried.index_of(position)};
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

  std::int64_t total = 0;
  for (const Shard& shard : shards) total += shard.num_cells();
  if (expect) expect(total);
  CellMerger(tilings, shards).for_each(visit);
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
