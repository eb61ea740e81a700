#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardmesh/plan/tiling.h"

namespace shardmesh {

/// Indexes what exists once for each side of a Move.
enum SideIndex : std::uint8_t { kFrom = 0, kTo = 1 };

using Tilings = std::array<Tiling, 2>;

/// A range of one dimension that lies within one piece's range of one segment, on both sides.
struct Span {
  Range range;
  std::array<std::int32_t, 2> segment;
  std::array<std::int32_t, 2> piece;  ///< The first of the twins that hold it.
};

/// A box of the tensor that has the same holders throughout, and the same needers: the unit that
/// the planner routes. On each side it lies in one *tile*, a box that some devices hold whole.
struct Cell {
  std::span<const Span> spans;       ///< One for each dimension.
  std::array<std::int64_t, 2> tile;  ///< Numbers its tile on each side.
  std::int64_t carried;              ///< Its coordinates on the carried axes.

  std::int64_t num_elements() const;
};

/// Visits once each cell that one of the given positions of either side touches, in time
/// proportional to their number. All calls visit cells in the same order, so a sender and a
/// receiver agree on the order of what passes between them. First tells `expect` the most that
/// there can be.
void for_each_cell(const Tilings& tilings,
                   const std::array<std::vector<std::int64_t>, 2>& positions,
                   const std::function<void(const Cell&)>& visit,
                   const std::function<void(std::int64_t)>& expect = {});

}  // namespace shardmesh
