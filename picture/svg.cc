// The parts of picture.h that write SVG.

#include <algorithm>
#include <array>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/context.h"
#include "shardmesh/picture/census.h"
#include "shardmesh/picture/grid.h"
#include "shardmesh/picture/picture.h"

namespace shardmesh {
namespace {

using picture::Band;
using picture::Grid;
using Pixels = std::int64_t;

constexpr std::array<std::string_view, picture::kNumColors> kTileColors = {
    "#a8cdf0", "#fbd0a0", "#b2e0b0", "#f6b4c0", "#cfbdec", "#f4e79c",
    "#a5e2e0", "#f4b498", "#b4bcf0", "#d5e8a0", "#f0c4ea", "#bfd2d0"};
constexpr std::array<std::string_view, 9> kHeatColors = {"#f3f4f6", "#fff3d6", "#fee7b4",
                                                         "#fed893", "#fdc677", "#fcb163",
                                                         "#f99a55", "#f4834d", "#ec6c48"};
constexpr std::string_view kInk = "#1f2933";
constexpr std::string_view kFaintInk = "#5f6b7a";
constexpr std::int64_t kMostColumns = 24;
constexpr Pixels kPadding = 16;
constexpr Pixels kLine = 18;
constexpr Pixels kCharacter = 8;  // At least the width of one, in any 12-pixel monospace font.

Pixels width_of(std::string_view text) { return count_characters(text) * kCharacter; }

std::string escape(std::string_view text) {
  std::string out;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '&' || text[i] == '<' || text[i] == '>' || text[i] == '"' || text[i] == '\'') {
      out += fmt::format("&#{};", static_cast<int>(text[i]));
    } else if (text.substr(i, 3) == "\xef\xbf\xbe" || text.substr(i, 3) == "\xef\xbf\xbf") {
      out += "\ufffd";  // XML has no way to write these two.
      i += 2;
    } else {
      out += text[i];
    }
  }
  return out;
}

enum class Anchor : std::uint8_t { kStart, kMiddle, kEnd };

/// A drawing that grows to hold what is put in it, from (0, 0) to the right and down.
class Canvas {
 public:
  Pixels width() const { return width_; }
  Pixels height() const { return height_; }
  bool mentions(std::string_view text) const { return body_.find(text) != std::string::npos; }

  void box(Pixels x, Pixels y, Pixels w, Pixels h, std::string_view fill, std::string_view tip) {
    body_ += fmt::format(
        R"(<rect x="{}" y="{}" width="{}" height="{}" rx="2" fill="{}"><title>{}</title></rect>)"
        "\n",
        x, y, w, h, fill, escape(tip));
    grow(x + w, y + h);
  }

  /// `y` is the middle of the line.
  void text(Pixels x, Pixels y, std::string_view text, Anchor anchor, std::string_view ink,
            bool bold = false) {
    constexpr std::array<std::string_view, 3> kAnchors = {"start", "middle", "end"};
    const auto index = static_cast<Pixels>(anchor);
    body_ += fmt::format(R"(<text x="{}" y="{}" text-anchor="{}" fill="{}"{}>{}</text>)"
                         "\n",
                         x, y + 4, kAnchors.at(index), ink, bold ? R"( font-weight="bold")" : "",
                         escape(text));
    grow(x + width_of(text) * (2 - index) / 2, y + kLine / 2);
  }

  /// A line below everything else, cut short if it is very long.
  void line(std::string text, std::string_view ink, bool bold = false) {
    constexpr std::int64_t kLongest = 120;
    if (count_characters(text) > kLongest) {
      std::size_t end = kLongest;
      while (!is_utf8(text.substr(0, end))) --end;
      text = text.substr(0, end) + "...";
    }
    this->text(0, height_ + kLine / 2, text, Anchor::kStart, ink, bold);
  }

  void skip(Pixels height) { height_ += height; }

  void place(Pixels x, Pixels y, const Canvas& part) {
    body_ += fmt::format("<g transform=\"translate({},{})\">\n{}</g>\n", x, y, part.body_);
    grow(x + part.width_, y + part.height_);
  }

  std::string document() const {
    return fmt::format(
        R"svg(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )svg"
        R"svg(font-family="Menlo, Consolas, 'DejaVu Sans Mono', monospace" font-size="12">
<rect width="{0}" height="{1}" rx="6" fill="#ffffff"/>
<g transform="translate({2},{2})">
{3}</g>
</svg>
)svg",
        width_ + 2 * kPadding, height_ + 2 * kPadding, kPadding, body_);
  }

 private:
  void grow(Pixels right, Pixels bottom) {
    width_ = std::max(width_, right);
    height_ = std::max(height_, bottom);
  }

  std::string body_;
  Pixels width_ = 0;
  Pixels height_ = 0;
};

/// Where each band starts and stops. Fused segments stand apart.
std::vector<Range> spans_of(const std::vector<Band>& bands, Pixels start, Pixels total,
                            Pixels least) {
  const Dims lengths = picture::band_lengths(bands, total, least);
  std::vector<Range> spans;
  for (std::size_t i = 0; i < bands.size(); ++i) {
    if (bands[i].starts_segment) start += 8;
    spans.push_back({start, start + lengths[i]});
    start += lengths[i];
  }
  return spans;
}

Pixels middle(Range span) { return (span.start + span.stop) / 2; }

/// The width that holds every label and every number of the ruler.
Pixels least_column(const Grid& grid) {
  constexpr std::int64_t kLongestLabel = 15;
  const std::string end =
      grid.numbers_columns ? std::to_string(grid.columns.back().range.stop) : "";
  const std::int64_t label = picture::longest_label(grid, kLongestLabel);
  return (std::max({std::ssize(end), label, std::int64_t{3}}) + 1) * kCharacter;
}

Canvas draw_panel(const Grid& grid, const picture::Panel& panel, Pixels extent) {
  Canvas canvas;
  if (!panel.title.empty()) canvas.line(panel.title, kInk);
  const std::string last_row = std::to_string(grid.rows.back().range.stop);
  const Pixels left = grid.numbers_rows ? width_of(last_row) + 8 : 0;
  const Pixels top = canvas.height() + (grid.numbers_columns ? kLine + 2 : 8);
  const Pixels height = grid.rows.size() == 1 && !grid.numbers_rows ? 56 : extent * 5 / 9;
  const std::vector<Range> xs = spans_of(grid.columns, left, extent, least_column(grid));
  const std::vector<Range> ys = spans_of(grid.rows, top, height, kLine + 2);

  for (std::size_t r = 0; r < ys.size(); ++r) {
    for (std::size_t c = 0; c < xs.size(); ++c) {
      const picture::Tile& tile = panel.tiles[r][c];
      if (tile.devices.empty()) {
        canvas.text(middle(xs[c]), middle(ys[r]), "···", Anchor::kMiddle, kFaintInk);
        continue;
      }
      canvas.box(xs[c].start + 1, ys[r].start + 1, xs[c].size() - 2, ys[r].size() - 2,
                 kTileColors.at(tile.color), "held by " + list_numbers(tile.devices, 80));
      canvas.text(middle(xs[c]), middle(ys[r]),
                  list_numbers(tile.devices, xs[c].size() / kCharacter - 1), Anchor::kMiddle, kInk);
    }
  }
  const auto ruler = [](const std::vector<Band>& bands, const std::vector<Range>& spans,
                        const auto& mark) {
    for (std::size_t i = 0; i < bands.size(); ++i) {
      mark(spans[i].start - (bands[i].starts_segment ? 4 : 0),
           std::to_string(bands[i].range.start));
    }
    mark(spans.back().stop, std::to_string(bands.back().range.stop));
  };
  if (grid.numbers_columns) {
    ruler(grid.columns, xs, [&](Pixels x, const std::string& index) {
      canvas.text(x, top - 10, index, Anchor::kMiddle, kFaintInk);
    });
  }
  if (grid.numbers_rows) {
    ruler(grid.rows, ys, [&](Pixels y, const std::string& index) {
      canvas.text(left - 6, y, index, Anchor::kEnd, kFaintInk);
    });
  }
  return canvas;
}

/// `make(n)` builds the grid with at most n columns. Panels go two to a row.
template <class Make>
Canvas draw_grid(const std::string& title, Pixels extent, Pixels widest, Make make) {
  const Grid grid = picture::widest_grid(kMostColumns, make, [&](const Grid& g) {
    return least_column(g) * std::ssize(g.columns) * (g.panels.size() > 1 ? 2 : 1) <= widest;
  });
  Canvas canvas;
  canvas.line(title, kInk, true);
  Pixels top = 0;
  for (std::size_t i = 0; i < grid.panels.size(); ++i) {
    const Canvas panel =
        draw_panel(grid, grid.panels[i], grid.panels.size() > 1 ? extent * 2 / 3 : extent);
    if (i % 2 == 0) top = canvas.height() + 6;
    canvas.place(i % 2 == 0 ? 0 : panel.width() + 2 * kPadding, top, panel);
  }
  canvas.skip(4);
  for (const std::string& caption : grid.captions) canvas.line(caption, kFaintInk);
  if (canvas.mentions(" +")) canvas.line(std::string(picture::kLegend), kFaintInk);
  return canvas;
}

/// One bar for each device or, where there are many, for the busiest of a few neighbours.
Canvas draw_received(const Mesh& mesh, const Dims& bytes) {
  constexpr std::int64_t kMostBars = 64;
  constexpr Pixels kHeight = 80;
  const std::int64_t most = *std::max_element(bytes.begin(), bytes.end());
  const std::int64_t group = ceil_div(std::ssize(bytes), kMostBars);
  const std::int64_t bars = ceil_div(std::ssize(bytes), group);
  const Pixels step = std::min<Pixels>(320 / bars, 40);
  const Dims numbers = device_numbers(mesh);
  Canvas canvas;
  canvas.line("received by each device: up to " + format_bytes(most), kInk, true);
  const Pixels base = canvas.height() + 8 + kHeight;
  for (std::int64_t bar = 0; bar < bars; ++bar) {
    const auto busiest =
        std::max_element(bytes.begin() + bar * group,
                         bytes.begin() + std::min((bar + 1) * group, std::ssize(bytes)));
    const Pixels height = std::max<Pixels>(scale(*busiest, kHeight, std::max<Pixels>(most, 1)), 1);
    canvas.box(
        bar * step, base - height, step - 1, height, "#7fb0e0",
        fmt::format("device {}: {}", numbers[busiest - bytes.begin()], format_bytes(*busiest)));
    if (bar % ceil_div(bars, 8) != 0) continue;
    canvas.text(bar * step + step / 2, base + kLine / 2 + 2, std::to_string(numbers[bar * group]),
                Anchor::kMiddle, kFaintInk);
  }
  return canvas;
}

Canvas draw_hosts(const picture::HeatMap& map) {
  Canvas canvas;
  canvas.line("from host to host: up to " + format_bytes(map.most), kInk, true);
  const bool figures = map.size() <= 4;
  const Pixels width = figures ? 80 : 256 / map.size();
  const Pixels height = figures ? 28 : width;
  const Pixels left = width_of(map.labels.back()) + 6;
  const Pixels top = canvas.height() + kLine + 6;
  for (std::int64_t from = 0; from < map.size(); ++from) {
    const Pixels y = top + from * height;
    if (from % ceil_div(map.size(), 8) == 0) {
      canvas.text(left - 6, y + height / 2, map.labels[from], Anchor::kEnd, kFaintInk);
      canvas.text(left + from * width + width / 2, top - 10, map.labels[from], Anchor::kMiddle,
                  kFaintInk);
    }
    for (std::int64_t to = 0; to < map.size(); ++to) {
      const std::string bytes = format_bytes(map.bytes[from][to]);
      const Pixels x = left + to * width;
      canvas.box(x, y, width - 1, height - 1,
                 kHeatColors.at(map.level(from, to, std::ssize(kHeatColors) - 1)),
                 fmt::format("{} to {}: {}", map.labels[from], map.labels[to], bytes));
      if (figures) canvas.text(x + width / 2, y + height / 2, bytes, Anchor::kMiddle, kInk);
    }
  }
  canvas.skip(4);
  canvas.line(map.caption(), kFaintInk);
  return canvas;
}

constexpr Pixels kExtent = 360;
constexpr Pixels kWidest = 800;

Canvas draw_layout(const std::string& title, const Layout& layout, const std::optional<Dims>& shape,
                   Pixels extent, Pixels widest) {
  Canvas canvas = draw_grid(title, extent, widest, [&](std::int64_t most) {
    return picture::layout_grid(layout, shape, most);
  });
  if (!shape || num_elements(*shape) == 0) return canvas;
  if (const Dims empty = empty_devices(layout, *shape); !empty.empty()) {
    canvas.line("empty shards: " + list_numbers(empty, 24), kFaintInk);
  }
  return canvas;
}

}  // namespace

std::string to_svg(const Layout& layout, const std::optional<Dims>& shape) {
  const std::string title = layout.summary() + (shape ? " on " + to_string(*shape) : "");
  return draw_layout(title, layout, shape, kExtent, kWidest).document();
}

std::string to_svg(const Mesh& mesh) {
  const auto make = [&](std::int64_t most) { return picture::mesh_grid(mesh, most); };
  return draw_grid(mesh.summary(), kExtent, kWidest, make).document();
}

std::string to_svg(const Move& move, const Traffic& traffic) {
  const auto draw_side = [&](const std::string& word, const Layout& layout, const Dims& shape) {
    return draw_layout(word + layout.summary(), layout, shape, kExtent * 5 / 6, kWidest / 2);
  };
  const Canvas from = draw_side("from ", move.from.layout, move.shape);
  const Canvas received = draw_received(move.to.layout.mesh(), traffic.bytes_received);
  const Pixels right = std::max(from.width(), received.width()) + 2 * kPadding;

  Canvas canvas;
  canvas.line(
      fmt::format("{} {}: {} between devices, {} of it between hosts", name(move.from.dtype),
                  to_string(move.shape), format_bytes(traffic.total_bytes()),
                  format_bytes(traffic.bytes_between_hosts)),
      kInk);
  Pixels top = canvas.height() + kPadding / 2;
  canvas.place(0, top, from);
  canvas.place(right, top, draw_side("to ", move.to.layout, move.to_shape()));
  top = canvas.height() + kPadding;
  canvas.place(0, top, received);
  if (const picture::HeatMap map = picture::heat_map(traffic, 32); map.size() > 1) {
    canvas.place(right, top, draw_hosts(map));
  }
  return canvas.document();
}

}  // namespace shardmesh
