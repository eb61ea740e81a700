#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/layout/layout.h"
#include "shardmesh/plan/traffic.h"

/// What the pictures show, apart from how a terminal or SVG draws it.
namespace shardmesh::picture {

inline constexpr int kNumColors = 12;

/// A row or column of tiles.
struct Band {
  Range range;
  Range pieces;  ///< Those that hold it; none for a gap, which stands for bands left out.
  bool starts_segment = false;

  bool is_gap() const { return pieces.empty(); }
};

struct Tile {
  Dims devices;  ///< Ascending; none in a gap.
  int color = 0;
};

/// One slice through the dimensions that are neither rows nor columns.
struct Panel {
  std::string title;
  std::vector<std::vector<Tile>> tiles;  ///< By row, then column.
};

struct Grid {
  std::vector<Band> rows;
  std::vector<Band> columns;
  bool numbers_rows = false;  ///< Whether the ranges are worth showing.
  bool numbers_columns = false;
  std::vector<Panel> panels;  ///< None if there are no elements.
  std::vector<std::string> captions;
};

/// Where there are more than `most_columns` columns, the middle ones become a gap.
Grid layout_grid(const Layout& layout, const std::optional<Dims>& shape, std::int64_t most_columns);
Grid mesh_grid(const Mesh& mesh, std::int64_t most_columns);

/// The grid with the most columns, up to `most`, that `fits`. `make(n)` builds one with at most n.
template <class Make, class Fits>
Grid widest_grid(std::int64_t most, Make make, Fits fits) {
  Grid grid = make(most);
  while (grid.columns.size() > 3 && !fits(grid)) grid = make(std::ssize(grid.columns) - 1);
  return grid;
}

/// The longest label of any tile, when labels should stay within `width`.
std::int64_t longest_label(const Grid& grid, std::int64_t width);
/// Explains the "0 +63" of `list_numbers`.
inline constexpr std::string_view kLegend = "+N: and N more devices";

/// Lengths in proportion to the bands' sizes that add up to about `total`, and are `least` or more.
Dims band_lengths(const std::vector<Band>& bands, std::int64_t total, std::int64_t least);

/// Bytes by sending and receiving host. Neighbouring hosts share a cell where there are many.
struct HeatMap {
  std::vector<std::string> labels;
  std::vector<Dims> bytes;
  std::int64_t most = 0;
  std::int64_t hosts_per_cell = 1;

  std::int64_t size() const { return std::ssize(labels); }
  /// From 0, for no bytes, to `top`, for the most.
  int level(std::int64_t from, std::int64_t to, int top) const;
  std::string caption() const;
};

HeatMap heat_map(const Traffic& traffic, std::int64_t most_cells);

}  // namespace shardmesh::picture
