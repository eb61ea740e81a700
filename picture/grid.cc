#include "shardmesh/picture/grid.h"

#include <algorithm>
#include <cmath>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/notation/foreign.h"
#include "shardmesh/picture/picture.h"

namespace shardmesh {
namespace picture {
namespace {

constexpr std::int64_t kMostRows = 24;
constexpr std::int64_t kMostPanels = 4;
constexpr std::int64_t kBandsAroundGap = 8;
constexpr std::int64_t kNoDim = -1;

/// A dimension, with its fused parts.
struct Cut : Partition {
  Cut(const Mesh& mesh, const Split& split, std::int64_t size) : Partition(mesh, split, size) {
    for (const std::int64_t part : split.segments) starts.push_back(starts.back() + part);
    if (split.segments.empty()) starts.push_back(size);
  }

  Dims starts = {0};
};

Band band_at(const Cut& partition, std::int64_t index) {
  const auto [range, segment, piece] = partition.find(index);
  return {range, partition.twins(segment, piece),
          range.start > 0 && std::ranges::binary_search(partition.starts, range.start)};
}

/// The bands of `span`, but never more than `most + 1` of them.
std::vector<Band> first_bands(const Cut& partition, Range span, std::int64_t most) {
  std::vector<Band> bands;
  for (; !span.empty() && std::ssize(bands) <= most; span.start = bands.back().range.stop) {
    bands.push_back(band_at(partition, span.start));
  }
  return bands;
}

/// At most `most` bands, which is 3 or more: all of them, or the first ones, a gap and the last.
std::vector<Band> some_bands(const Cut& partition, Range span, std::int64_t most) {
  std::vector<Band> bands = first_bands(partition, span, most);
  if (std::ssize(bands) <= most) return bands;
  bands.resize(most - 2);
  const Band last = band_at(partition, span.stop - 1);
  bands.push_back({.range = {bands.back().range.stop, last.range.start}});
  bands.push_back(last);
  return bands;
}

std::vector<Band> bands_of(const Cut& partition, std::int64_t size, std::int64_t most) {
  std::vector<Band> bands = first_bands(partition, {0, size}, most);
  if (std::ssize(bands) <= most) return bands;
  const Dims& starts = partition.starts;
  const std::int64_t share = std::min(most / (std::ssize(starts) - 1), kBandsAroundGap);
  if (share < 3) return some_bands(partition, {0, size}, std::min(most, kBandsAroundGap));
  bands.clear();
  for (std::int64_t s = 1; s < std::ssize(starts); ++s) {
    const std::vector<Band> some = some_bands(partition, {starts[s - 1], starts[s]}, share);
    bands.insert(bands.end(), some.begin(), some.end());
  }
  return bands;
}

/// Lays out one layout. Each dimension is the rows, the columns, or sliced into panels.
class Builder {
 public:
  Builder(const Layout& layout, const std::optional<Dims>& shape)
      : layout_(layout), numbers_(device_numbers(layout.mesh())) {
    if (shape) layout.check_shape("picture", *shape);
    const Mesh& mesh = layout.mesh();
    std::vector<bool> splits(mesh.axes().size());
    for (std::int64_t d = 0; d < (shape ? std::ssize(*shape) : layout.rank()); ++d) {
      Split split = layout.split(d);
      const std::optional<std::int64_t> size = foreign::known_size(split, d, {.shape = shape});
      if (!size) split.block = 1;
      // Of an unknown size, it draws enough to show the pattern.
      sizes_.push_back(
          size.value_or(AxisSet(mesh, split.axes).size() * (split.scatters() ? 2 : 1)));
      partitions_.emplace_back(mesh, split, sizes_.back());
      known_.push_back(size.has_value());
      for (const std::string& axis : split.axes) splits[mesh.axis_index(axis)] = true;
    }
    for (int a = 0; a < std::ssize(splits); ++a) {
      if (!splits[a]) unsplit_.add(mesh, a);
    }
    choose_sides();
  }

  std::int64_t row_dim() const { return row_dim_; }
  std::int64_t column_dim() const { return column_dim_; }

  Grid build(std::int64_t most_columns) const {
    if (std::count(sizes_.begin(), sizes_.end(), 0) > 0) {
      return {.captions = {"the tensor has no elements"}};
    }
    const auto is_cut = [](const Partition& partition) { return partition.num_pieces() > 1; };
    const bool sliced = std::count_if(partitions_.begin(), partitions_.end(), is_cut) > 2;
    Grid grid{.rows = side(row_dim_, sliced ? kMostRows / kMostPanels : kMostRows),
              .columns = side(column_dim_, std::max<std::int64_t>(most_columns, 3)),
              .numbers_rows = row_dim_ != kNoDim && known_[row_dim_],
              .numbers_columns = column_dim_ != kNoDim && known_[column_dim_]};
    std::vector<Band> at;
    for (const Cut& partition : partitions_) at.push_back(band_at(partition, 0));
    bool more = true;
    for (; more && std::ssize(grid.panels) < kMostPanels; more = next_panel(at)) {
      grid.panels.push_back({title(at), tiles(grid, at)});
    }
    if (grid.panels.size() == 1) grid.panels[0].title.clear();
    if (more)
      grid.captions.push_back(fmt::format("only the first {} slices are drawn", kMostPanels));
    return grid;
  }

 private:
  std::string slice(std::int64_t dim, const Band& band) const {
    const Range range = band.range;
    if (is_side(dim) || range.size() == sizes_[dim]) return ":";
    if (known_[dim]) return fmt::format("{}:{}", range.start, range.stop);
    return fmt::format("{}={}", Split{.axes = layout_.split(dim).axes}.to_string(),
                       band.pieces.start);
  }

  bool is_side(std::int64_t dim) const { return dim == row_dim_ || dim == column_dim_; }

  /// The last two dimensions that are cut, or else the last two.
  void choose_sides() {
    Dims chosen;
    for (const bool cut : {true, false}) {
      for (std::int64_t d = std::ssize(sizes_) - 1; d >= 0 && chosen.size() < 2; --d) {
        if ((partitions_[d].num_pieces() > 1) == cut) chosen.push_back(d);
      }
    }
    std::sort(chosen.begin(), chosen.end());
    if (!chosen.empty()) column_dim_ = chosen.back();
    if (chosen.size() == 2) row_dim_ = chosen.front();
  }

  std::vector<Band> side(std::int64_t dim, std::int64_t most) const {
    if (dim == kNoDim) return {{{0, 1}, {0, 1}}};
    return bands_of(partitions_[dim], sizes_[dim], most);
  }

  bool next_panel(std::vector<Band>& at) const {
    for (std::int64_t d = std::ssize(at) - 1; d >= 0; --d) {
      if (is_side(d)) continue;
      const std::int64_t next = at[d].range.stop % sizes_[d];
      at[d] = band_at(partitions_[d], next);
      if (next > 0) return true;
    }
    return false;
  }

  std::string title(const std::vector<Band>& at) const {
    std::vector<std::string> parts;
    for (std::int64_t d = 0; d < std::ssize(at); ++d) parts.push_back(slice(d, at[d]));
    return fmt::format("[{}]", fmt::join(parts, ", "));
  }

  std::vector<std::vector<Tile>> tiles(const Grid& grid, std::vector<Band> at) const {
    std::vector<std::vector<Tile>> all;
    for (const Band& row : grid.rows) {
      all.emplace_back();
      for (const Band& column : grid.columns) {
        if (row_dim_ != kNoDim) at[row_dim_] = row;
        if (column_dim_ != kNoDim) at[column_dim_] = column;
        all.back().push_back(row.is_gap() || column.is_gap() ? Tile{} : tile(at));
      }
    }
    return all;
  }

  Tile tile(const std::vector<Band>& at) const {
    Dims positions;
    for (std::int64_t k = 0; k < unsplit_.size(); ++k) positions.push_back(unsplit_.offset_of(k));
    std::int64_t shard = 0;
    for (std::size_t d = 0; d < at.size(); ++d) {
      Dims more;
      for (std::int64_t piece = at[d].pieces.start; piece < at[d].pieces.stop; ++piece) {
        for (const std::int64_t p : positions)
          more.push_back(p + partitions_[d].position_of(piece));
      }
      positions = std::move(more);
      // A step that is a multiple of the palette would paint whole columns alike.
      const std::int64_t pieces = partitions_[d].num_pieces();
      shard = (shard * (pieces % kNumColors == 0 ? 5 : pieces) + at[d].pieces.start) % kNumColors;
    }
    for (std::int64_t& position : positions) position = numbers_[position];
    std::sort(positions.begin(), positions.end());
    return {std::move(positions), static_cast<int>(shard)};
  }

  const Layout& layout_;
  Dims numbers_;
  std::vector<Cut> partitions_;
  Dims sizes_;
  std::vector<bool> known_;
  AxisSet unsplit_;
  std::int64_t row_dim_ = kNoDim;
  std::int64_t column_dim_ = kNoDim;
};

/// Puts a line such as "rows: x; columns: y" first among the captions.
template <class Describe>
void caption_sides(Grid& grid, const Builder& builder, Describe describe) {
  if (grid.panels.empty() || builder.column_dim() == kNoDim) return;
  std::string text = "columns: " + describe(builder.column_dim());
  if (builder.row_dim() != kNoDim) text = "rows: " + describe(builder.row_dim()) + "; " + text;
  grid.captions.insert(grid.captions.begin(), text);
}

}  // namespace

Grid layout_grid(const Layout& layout, const std::optional<Dims>& shape,
                 std::int64_t most_columns) {
  if (layout.mesh().is_empty() && !shape) return {.captions = {"there are no devices"}};
  const Builder builder(layout, shape);
  Grid grid = builder.build(most_columns);
  caption_sides(grid, builder, [&](std::int64_t dim) {
    const Split& split = layout.split(dim);
    if (split.wildcard != Wildcard::kNone) return fmt::format("dim {}, {}", dim, split.to_string());
    if (split.axes.empty()) return fmt::format("dim {}, whole", dim);
    return fmt::format("dim {} over {}", dim, Split{.axes = split.axes}.to_string());
  });
  if (const Partial& partial = layout.partial(); !partial.axes.empty()) {
    grid.captions.push_back(fmt::format("each tile is a pending {} over {}",
                                        name(partial.reduction), fmt::join(partial.axes, ", ")));
  }
  return grid;
}

Grid mesh_grid(const Mesh& mesh, std::int64_t most_columns) {
  if (mesh.is_empty()) return layout_grid({}, std::nullopt, most_columns);
  std::vector<Split> splits;
  for (const MeshAxis& axis : mesh.axes()) splits.push_back({.axes = {axis.name}});
  const Layout layout =
      mesh.is_single_device() ? Layout::on_single_device(mesh) : Layout(splits, mesh);
  const Builder builder(layout, std::nullopt);
  Grid grid = builder.build(most_columns);
  caption_sides(grid, builder, [&](std::int64_t dim) { return spell_name(mesh.axes()[dim].name); });
  return grid;
}

std::int64_t longest_label(const Grid& grid, std::int64_t width) {
  std::int64_t longest = 0;
  for (const Panel& panel : grid.panels) {
    for (const std::vector<Tile>& row : panel.tiles) {
      for (const Tile& tile : row) {
        longest = std::max(longest, std::ssize(list_numbers(tile.devices, width)));
      }
    }
  }
  return longest;
}

Dims band_lengths(const std::vector<Band>& bands, std::int64_t total, std::int64_t least) {
  std::int64_t drawn = 0;
  for (const Band& band : bands) drawn += band.is_gap() ? 0 : band.range.size();
  Dims lengths;
  for (const Band& band : bands) {
    lengths.push_back(band.is_gap() ? least
                                    : std::max(least, scale(band.range.size(), total, drawn)));
  }
  return lengths;
}

int HeatMap::level(std::int64_t from, std::int64_t to, int top) const {
  if (bytes[from][to] == 0) return 0;
  return static_cast<int>(
      std::ceil(static_cast<double>(bytes[from][to]) / static_cast<double>(most) * top));
}

std::string HeatMap::caption() const {
  const std::string sides = "rows: sending host; columns: receiving host";
  return hosts_per_cell == 1 ? sides : fmt::format("{}; {} to a cell", sides, hosts_per_cell);
}

HeatMap heat_map(const Traffic& traffic, std::int64_t most_cells) {
  std::vector<std::int32_t> hosts;
  for (const auto& entry : traffic.by_hosts) {
    hosts.insert(hosts.end(), {entry.first.first, entry.first.second});
  }
  std::sort(hosts.begin(), hosts.end());
  hosts.erase(std::unique(hosts.begin(), hosts.end()), hosts.end());

  HeatMap map{.hosts_per_cell = std::max<std::int64_t>(ceil_div(std::ssize(hosts), most_cells), 1)};
  for (std::int64_t i = 0; i < std::ssize(hosts); i += map.hosts_per_cell) {
    map.labels.push_back(std::to_string(hosts[i]));
  }
  map.bytes.assign(map.size(), Dims(map.size()));
  const auto cell = [&](std::int32_t host) {
    return (std::lower_bound(hosts.begin(), hosts.end(), host) - hosts.begin()) /
           map.hosts_per_cell;
  };
  for (const auto& [pair, bytes] : traffic.by_hosts) {
    map.most = std::max(map.most, map.bytes[cell(pair.first)][cell(pair.second)] += bytes);
  }
  return map;
}

}  // namespace picture

std::string list_numbers(const Dims& numbers, std::int64_t width) {
  if (numbers.size() < 2) return numbers.empty() ? "" : std::to_string(numbers[0]);
  std::string runs;
  for (std::size_t i = 0, end = 1; i < numbers.size() && std::ssize(runs) <= width; i = end++) {
    while (end < numbers.size() && numbers[end] == numbers[end - 1] + 1) ++end;
    if (end - i < 3) end = i + 1;
    runs += fmt::format("{}{}", i > 0 ? "," : "", numbers[i]);
    if (end - i > 1) runs += fmt::format("-{}", numbers[end - 1]);
  }
  if (std::ssize(runs) <= width) return runs;
  const std::int64_t step = numbers[1] - numbers[0];
  const bool regular = std::adjacent_find(numbers.begin(), numbers.end(), [&](auto a, auto b) {
                         return b - a != step;
                       }) == numbers.end();
  std::string stepped = fmt::format("{},{}..{}", numbers[0], numbers[1], numbers.back());
  if (regular && std::ssize(stepped) <= width) return stepped;
  return fmt::format("{} +{}", numbers[0], numbers.size() - 1);
}

std::int64_t count_characters(std::string_view text) {
  return std::count_if(text.begin(), text.end(),
                       [](unsigned char byte) { return (byte & 0xc0U) != 0x80; });
}

}  // namespace shardmesh
