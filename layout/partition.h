#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/core/shape.h"
#include "shardmesh/layout/split.h"
#include "shardmesh/mesh/axis_set.h"

namespace shardmesh {

/// A Split applied to a dimension of known size: which indices each piece holds, in closed form.
///
/// *Pieces* are numbered row-major over the split's axes. The dimension is a sequence of *cycles*,
/// each of which repeats a few *segments*. A piece holds one range, possibly empty, of each turn of
/// a segment. Two such ranges are either disjoint or, under `repeat`, equal.
///
/// So 23 indices, cyclic in blocks of 2 over 3 pieces, are the segment 0:6 three times, and then
/// the segment 18:23 once. Fused parts and explicit ranges are segments too, and form cycles where
/// many of them follow a pattern.
class Partition {
 public:
  struct Cycle {
    std::int64_t start;
    std::int64_t period;
    std::int64_t turns;
    Range segments;

    Range extent() const { return {start, start + period * turns}; }
  };
  /// The indices around a given one that the same pieces hold.
  struct Spot {
    Range range;
    std::int64_t segment;
    std::int64_t piece;  ///< The first of the twins.
  };

  /// `split` is one of a Layout on `mesh`, and `size` fits it: see Layout::check_shape.
  Partition(const Mesh& mesh, const Split& split, std::int64_t size);

  std::int64_t num_pieces() const { return pieces_; }
  std::int64_t num_segments() const { return std::ssize(segments_); }
  const std::vector<Cycle>& cycles() const { return cycles_; }
  const Cycle& cycle_of(std::int64_t s) const { return cycles_[segments_[s].cycle]; }
  /// Whether no segment comes twice, and within each the ranges ascend with the piece.
  bool is_simple() const { return simple_; }

  /// The global indices that `piece` holds of the first turn of segment `s`.
  Range range(std::int64_t s, std::int64_t piece) const;
  std::int64_t piece_size(std::int64_t piece) const;
  /// At least the size of every piece.
  std::int64_t size_bound() const;
  /// The piece's ranges in local order, merged where adjacent, without empty ones. With `own`, it
  /// leaves out those that an earlier piece holds too.
  std::vector<Range> ranges(std::int64_t piece, bool own = false) const;

  /// The segment that holds `index`.
  std::int64_t segment_at(std::int64_t index) const;
  /// The first piece that holds `index`, which lies in the first turn of segment `s`.
  std::int64_t piece_at(std::int64_t s, std::int64_t index) const;
  Spot find(std::int64_t index) const;
  /// The pieces whose range of segment `s` is the same as that of `piece`.
  Range twins(std::int64_t s, std::int64_t piece) const;
  /// Numbers the sets of twins, from 0 to below `num_groups`.
  std::int64_t group(std::int64_t s, std::int64_t piece) const {
    return repeat_ ? s * pieces_ + piece : piece;
  }
  std::int64_t num_groups() const { return group(num_segments() - 1, pieces_); }

  /// The piece that a mesh position holds.
  std::int64_t piece_of(std::int64_t position) const { return axes_.index_of(position); }
  /// What the coordinates of `piece` add to a position.
  std::int64_t position_of(std::int64_t piece) const { return axes_.offset_of(piece); }

 private:
  /// Who holds a segment, if it is not one piece alone.
  static constexpr std::int32_t kByRule = -1;
  static constexpr std::int32_t kReversed = -2;

  struct Segment {
    Range range;
    std::int64_t block = 1;
    std::int32_t holder = kByRule;
    std::int32_t cycle = 0;
  };

  void add_part(Range part, std::int64_t block, SplitRule rule, std::vector<Segment>& pending);
  void add_cycles(std::vector<Segment>& pending);
  void add_cycle(const Segment* first, std::int64_t count, std::int64_t turns);
  void count_kinds();
  std::int64_t num_blocks(std::int64_t s) const;
  bool repeats(std::int64_t blocks) const { return repeat_ && blocks > 0 && blocks < pieces_; }
  Range block_range(std::int64_t blocks, std::int64_t piece) const;

  AxisSet axes_;
  std::int64_t pieces_;
  SplitRule rule_;
  bool repeat_;
  bool simple_ = true;
  bool many_ = false;  // Whether there are enough segments for cycles to pay.
  std::vector<Cycle> cycles_;
  std::vector<Segment> segments_;
  Dims piece_starts_;  // Only for explicit sizes or ranges: the sums of the earlier pieces' sizes.
  // Only for many segments: one of each size and block, and how often such a one comes.
  std::vector<std::pair<std::int64_t, std::int64_t>> kinds_;
};

/// Where one piece keeps the indices that it holds. The partition must outlive it.
class LocalIndices {
 public:
  struct Run {
    Range range;         ///< Global.
    std::int64_t local;  ///< Of its start.
  };

  LocalIndices(const Partition& partition, std::int64_t piece);

  /// The piece's range around `index`, which it holds.
  Run around(std::int64_t index) const;
  std::int64_t operator()(std::int64_t index) const {
    const Run run = around(index);
    return run.local + index - run.range.start;
  }

 private:
  const Partition* partition_;
  std::int64_t piece_;
  /// By segment: where its first turn starts, and what each further turn adds.
  std::vector<std::pair<std::int64_t, std::int64_t>> places_;
};

}  // namespace shardmesh
