// The parts of picture.h that draw with characters.

#include <algorithm>
#include <array>
#include <numeric>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/picture/grid.h"
#include "shardmesh/picture/picture.h"

namespace shardmesh {
namespace {

using picture::Grid;

// Backgrounds from the 256-colour table, light enough for black text.
constexpr std::array<int, picture::kNumColors> kTileCodes = {153, 223, 157, 218, 183, 229,
                                                             159, 216, 147, 193, 225, 152};
constexpr std::array<int, 5> kHeatCodes = {255, 230, 222, 215, 209};
constexpr std::array<std::string_view, 5> kShades = {"· ", "░░", "▒▒", "▓▓", "██"};

/// A horizontal line. Double lines are the seams between fused segments.
struct Rule {
  std::string_view left, line, joint, seam, right;
};
constexpr Rule kTop = {"┌", "─", "┬", "╥", "┐"};
constexpr Rule kInner = {"├", "─", "┼", "╫", "┤"};
constexpr Rule kSeam = {"╞", "═", "╪", "╬", "╡"};
constexpr Rule kBottom = {"└", "─", "┴", "╨", "┘"};

std::string repeat(std::string_view text, std::int64_t count) {
  std::string out;
  for (std::int64_t i = 0; i < count; ++i) out += text;
  return out;
}

std::string paint(const std::string& text, int background) {
  return fmt::format("\x1b[38;5;16;48;5;{}m{}\x1b[0m", background, text);
}

std::int64_t digits(std::int64_t value) { return std::ssize(std::to_string(value)); }

/// Draws the panels of a grid, all with the same measures.
class Painter {
 public:
  Painter(const Grid& grid, const TerminalStyle& style)
      : grid_(grid),
        style_(style),
        margin_(grid.numbers_rows ? digits(grid.rows.back().range.stop) + 1 : 0),
        heights_(picture::band_lengths(grid.rows, grid.rows.size() > 1 ? 6 : 3, 1)) {
    const std::int64_t end = grid.numbers_columns ? digits(grid.columns.back().range.stop) : 0;
    const std::int64_t count = std::ssize(grid.columns);
    const std::int64_t room = style.columns - margin_ - std::max<std::int64_t>(end, 1) - count;
    const auto least = [&](std::int64_t label_width) {
      return std::max({end, std::int64_t{3}, picture::longest_label(grid, label_width) + 2});
    };
    widths_ = picture::band_lengths(grid.columns, std::min<std::int64_t>(room, 44),
                                    least(std::min<std::int64_t>(room / count - 2, 16)));
    if (total_width() > room) widths_.assign(count, least(room / count - 2));
    fits_ = total_width() <= room;
  }

  bool fits() const { return fits_; }

  std::string draw(const picture::Panel& panel) const {
    std::string out = panel.title.empty() ? "" : panel.title + '\n';
    if (grid_.numbers_columns) out += ruler();
    for (std::size_t r = 0; r < grid_.rows.size(); ++r) {
      const picture::Band& row = grid_.rows[r];
      out += border(row.range.start, r == 0 ? kTop : row.starts_segment ? kSeam : kInner);
      for (std::int64_t line = 0; line < heights_[r]; ++line) {
        out += repeat(" ", margin_);
        for (std::size_t c = 0; c < widths_.size(); ++c) {
          out += grid_.columns[c].starts_segment ? "║" : "│";
          out += cell(panel.tiles[r][c], widths_[c], line == (heights_[r] - 1) / 2);
        }
        out += "│\n";
      }
    }
    return out + border(grid_.rows.back().range.stop, kBottom);
  }

 private:
  std::int64_t total_width() const {
    return std::accumulate(widths_.begin(), widths_.end(), std::int64_t{0});
  }

  std::string ruler() const {
    std::string out = repeat(" ", margin_);
    for (std::size_t c = 0; c < widths_.size(); ++c) {
      out += fmt::format("{:<{}}", grid_.columns[c].range.start, widths_[c] + 1);
    }
    return out + fmt::format("{}\n", grid_.columns.back().range.stop);
  }

  std::string border(std::int64_t index, const Rule& rule) const {
    std::string out = grid_.numbers_rows ? fmt::format("{:>{}} ", index, margin_ - 1) : "";
    for (std::size_t c = 0; c < widths_.size(); ++c) {
      out += c == 0 ? rule.left : grid_.columns[c].starts_segment ? rule.seam : rule.joint;
      out += repeat(rule.line, widths_[c]);
    }
    return out.append(rule.right) + '\n';
  }

  std::string cell(const picture::Tile& tile, std::int64_t width, bool labelled) const {
    if (tile.devices.empty()) return fmt::format("{:^{}}", labelled ? "..." : "", width);
    const std::string text =
        fmt::format("{:^{}}", labelled ? list_numbers(tile.devices, width - 2) : "", width);
    return style_.color ? paint(text, kTileCodes.at(tile.color)) : text;
  }

  const Grid& grid_;
  TerminalStyle style_;
  std::int64_t margin_;
  Dims heights_;
  Dims widths_;
  bool fits_;
};

/// `make(n)` builds the grid with at most n columns.
template <class Make>
std::string draw(const TerminalStyle& style, Make make) {
  constexpr std::int64_t kMostColumns = 24;
  const Grid grid = picture::widest_grid(kMostColumns, make,
                                         [&](const Grid& g) { return Painter(g, style).fits(); });
  std::string out;
  for (const picture::Panel& panel : grid.panels) out += Painter(grid, style).draw(panel);
  const bool abridged = out.find(" +") != std::string::npos;
  for (const std::string& caption : grid.captions) out += caption + '\n';
  return abridged ? out.append(picture::kLegend) + '\n' : out;
}

}  // namespace

std::string to_terminal(const Layout& layout, const std::optional<Dims>& shape,
                        const TerminalStyle& style) {
  return draw(style, [&](std::int64_t most) { return picture::layout_grid(layout, shape, most); });
}

std::string to_terminal(const Mesh& mesh, const TerminalStyle& style) {
  return draw(style, [&](std::int64_t most) { return picture::mesh_grid(mesh, most); });
}

std::string to_terminal(const Traffic& traffic, const TerminalStyle& style) {
  constexpr std::int64_t kFigureWidth = 10;
  const picture::HeatMap map =
      picture::heat_map(traffic, std::clamp<std::int64_t>(style.columns / 2 - 6, 4, 32));
  if (map.size() == 0) return "";
  const std::int64_t margin = std::ssize(map.labels.back());
  const bool figures = margin + 1 + map.size() * kFigureWidth <= style.columns;
  std::string out = repeat(" ", margin + 1);
  for (std::int64_t to = 0; to < map.size(); to += figures ? 1 : 4) {
    out += figures ? fmt::format("{:>{}}", map.labels[to], kFigureWidth)
                   : fmt::format("{:<8}", map.labels[to]);
  }
  out.erase(out.find_last_not_of(' ') + 1);
  for (std::int64_t from = 0; from < map.size(); ++from) {
    out += fmt::format("\n{:>{}} ", map.labels[from], margin);
    for (std::int64_t to = 0; to < map.size(); ++to) {
      const int level = map.level(from, to, std::ssize(kShades) - 1);
      if (!figures) {
        out += kShades.at(level);
        continue;
      }
      const std::string text =
          fmt::format("{:>{}}", level == 0 ? "-" : format_bytes(map.bytes[from][to]), kFigureWidth);
      out += style.color ? paint(text, kHeatCodes.at(level)) : text;
    }
  }
  out += fmt::format("\n{}\n", map.caption());
  if (!figures) out += fmt::format("· nothing; ░▒▓█ up to {}\n", format_bytes(map.most));
  return out;
}

}  // namespace shardmesh
