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
/// Some positions of each side's mesh.
using Positions = std::array<std::vector<std::int64_t>, 2>;

/// Who holds some indices of one dimension.
struct Place {
  std::int32_t segment = 0;
  std::int32_t piece = 0;  ///< The first of the twins.
};

/// A strided box of elements, and where it lies in both tensors.
struct Box {
  std::span<const std::int64_t> extent;
  std::array<std::span<const std::int64_t>, 2> origin;  ///< The global index of its first element.
  /// For each axis of the box, its step in each dimension of the source and then of the
  /// destination. With none, the axes are the dimensions of both.
  std::span<const std::int64_t> steps;

  std::int64_t step(std::size_t axis, SideIndex side, std::size_t dim) const {
    const std::size_t sources = origin[kFrom].size();
    return steps[axis * (sources + origin[kTo].size()) + (side == kTo ? sources : 0) + dim];
  }
};

/// A box that has the same holders throughout, and the same needers: the unit that the planner
/// routes. On each side it lies in one *tile*, a set of elements that some devices hold whole.
/// Equal steps in the box are equal steps in their memory.
struct Cell {
  Box box;
  std::array<std::span<const Place>, 2> places;  ///< One for each dimension.
  std::array<std::int64_t, 2> tile;              ///< Numbers its tile on each side.
  std::int64_t carried;                          ///< Its coordinates on the carried axes.

  std::int64_t num_elements() const;
};

using VisitCell = std::function<void(const Cell&)>;

/// Whether a move keeps every index, between simple tilings. Its cells are then products of ranges.
bool is_plain(const Move& move, const Tilings& tilings);

/// Visits once each cell that one of the given positions of either side touches. All calls visit
/// cells in the same order, so a sender and a receiver agree on the order of what passes between
/// them.
///
/// A plain move takes time in proportion to those cells, and first tells `expect` the most that
/// there can be. Any other also takes time for all the pieces of each dimension.
void for_each_cell(const Move& move, const Tilings& tilings, const Positions& positions,
                   const VisitCell& visit, const std::function<void(std::int64_t)>& expect = {});

/// Visits every cell once.
void for_all_cells(const Move& move, const Tilings& tilings, const VisitCell& visit);

}  // namespace shardmesh
