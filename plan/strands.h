#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardmesh/plan/cells.h"
#include "shardmesh/plan/lattice.h"

/// The cells of a move that is not plain.
///
/// A region's pairs are lattices with a coordinate for each dimension of both tensors. Dimensions
/// that share no axis of a lattice are cut independently, so they form separate *strands*, and a
/// cell is one span of each. Take `t[1:, ::2]` from rows to columns on p devices. One strand joins
/// the two row dimensions and has p spans, the other does so for the columns, and they make p * p
/// cells.
namespace shardmesh {

/// What a position holds or needs of a move.
struct Load {
  double elements = 0;
  double cells = 0;
};

/// The strands of one lattice. The tilings must outlive it.
class Braid {
 public:
  Braid(const Lattice& lattice, const Tilings& tilings);

  void for_each_cell(const Positions& positions, const VisitCell& visit) const;
  void for_all_cells(const VisitCell& visit) const;
  /// Adds to the load of each position whose coordinates are 0 on the axes that split nothing.
  void add_loads(SideIndex side, std::vector<Load>& loads) const;

 private:
  struct Span {
    Lattice lattice;            // It has one more coordinate to work with, and one for quotients.
    std::vector<Place> places;  // By coordinate of the strand.
  };
  struct Strand {
    std::vector<std::size_t> coordinates;
    std::vector<Span> spans;
  };
  /// A cell: a span of each strand, and then its coordinates on the carried axes.
  using Choice = Dims;
  class Assembler;

  SideIndex side_of(std::size_t c) const { return c < tilings_[kFrom].dims.size() ? kFrom : kTo; }
  const Partition& partition(std::size_t c) const;
  void cut(Strand& strand, std::size_t number) const;
  bool holds(const Strand& strand, const Span& span, SideIndex side, std::int64_t position) const;

  const Tilings& tilings_;
  std::size_t count_;  // Of the coordinates.
  std::vector<Strand> strands_;
};

void for_each_braid(const Move& move, const Tilings& tilings,
                    const std::function<void(const Braid&)>& visit);

/// For each side, by position, as `Braid::add_loads` counts them.
std::array<std::vector<Load>, 2> count_loads(const Move& move, const Tilings& tilings);

}  // namespace shardmesh
