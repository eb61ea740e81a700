#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardmesh/layout/layout.h"
#include "shardmesh/plan/placement.h"
#include "shardmesh/plan/region.h"
#include "shardmesh/quantize/blocks.h"

namespace shardmesh::quantize {

/// A tensor, without its memory.
struct Operand {
  Dims shape;
  DType dtype;
  Layout layout;
  Placement placement;
};

/// Where the elements of a rectangle are in one device's component. The numbers are *spaced
/// offsets*, which hold a local index for each dimension as a digit, so they need no strides.
struct Site {
  std::int64_t position;
  std::int64_t first;
  std::int64_t down;
  std::int64_t across;

  /// The site of `part`, if this is that of `whole`.
  Site of(const Rect& part, const Rect& whole) const {
    return {position,
            first + (part.rows.start - whole.rows.start) * down +
                (part.columns.start - whole.columns.start) * across,
            down, across};
  }
};

/// Turns a spaced offset in a tensor of `shape` into one in a component with `strides`.
std::int64_t strided_offset(std::int64_t spaced, const Dims& shape, const Dims& strides);

/// A rectangle that some devices hold whole.
struct Plot {
  Rect rect;
  std::vector<Site> sites;  ///< The replicas of one piece are side by side.
};

/// How the part of a stack of matrices that a tensor holds is cut among its devices.
class Plots {
 public:
  /// `regions` pair the tensor's elements with the stack's, and name none of those twice. Returns
  /// nothing if the rectangles would be too small to be worth listing.
  static std::optional<Plots> find(const Operand& tensor, const Regions& regions,
                                   const Stack& stack);
  /// For a tensor that is the stack.
  Plots(const Operand& tensor, const Stack& stack);

  const std::vector<Plot>& all() const { return plots_; }
  /// Those that share an element with `rect`.
  std::vector<const Plot*> meeting(const Rect& rect) const;

 private:
  Plots() = default;
  bool list(const Operand& tensor, const Regions& regions, const Stack& stack, std::int64_t most);

  std::vector<Plot> plots_;  // By their first row.
  Dims furthest_;            // The highest stop of the rows of each plot and those before it.
};

/// A rectangle of a stack, and where its elements are on the other side of a region.
struct MappedRect {
  Rect rect;
  Site site;
};

/// Cuts a region whose `to` side numbers the elements of `stack` into rectangles. Returns false,
/// having stopped early, if `out` would grow past `most`.
bool append_rects(const Region& region, const Stack& stack, std::int64_t most,
                  std::vector<MappedRect>& out);

std::int64_t count_elements(const Regions& regions);

/// Pairs a rectangle's elements in `stack` with `first` and on, row by row.
Region region_of(const Rect& rect, const Stack& stack, std::int64_t first = 0);

/// Pairs the elements of `stack` with their spaced offsets.
Region spacing_of(const Stack& stack);

}  // namespace shardmesh::quantize
