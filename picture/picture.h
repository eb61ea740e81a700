#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardmesh/layout/layout.h"
#include "shardmesh/plan/plan.h"

#pragma GCC visibility push(default)
/// Pictures of a tensor tiled by the devices that hold it, and of what a plan moves. Their size is
/// bounded: past a few tiles on a side, the middle ones are left out. With no shape, all pieces are
/// drawn alike. Devices are shown by their `device_numbers`.
namespace shardmesh {

struct TerminalStyle {
  std::int64_t columns = 100;
  bool color = false;
};

std::string to_terminal(const Layout& layout, const std::optional<Dims>& shape,
                        const TerminalStyle& style);
std::string to_terminal(const Mesh& mesh, const TerminalStyle& style);
/// Bytes by sending and receiving host: a matrix, or for many hosts a heat map.
std::string to_terminal(const Traffic& traffic, const TerminalStyle& style);

/// A whole SVG document, which also embeds in HTML: it has no ids, styles or scripts.
std::string to_svg(const Layout& layout, const std::optional<Dims>& shape = std::nullopt);
std::string to_svg(const Mesh& mesh);
/// Both layouts of a move, the bytes that each device receives, and those between hosts.
std::string to_svg(const Move& move, const Traffic& traffic);

/// Ascending numbers in at most `width` characters if at all possible: "0,1,2", "0-7", "0,8..56"
/// or, for the first and how many more, "0 +63".
std::string list_numbers(const Dims& numbers, std::int64_t width);

/// The characters in UTF-8 text.
std::int64_t count_characters(std::string_view text);

}  // namespace shardmesh
#pragma GCC visibility pop
