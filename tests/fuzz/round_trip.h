#pragma once

#include <type_traits>

#include "shardmesh/core/error.h"
#include "shardmesh/proto/convert.h"
#include "shardmesh/tests/fuzz/fuzz.h"

namespace shardmesh::fuzz {

/// Larger meshes take the same paths, and would slow the search.
inline constexpr std::int64_t kFewDevices = 512;

inline void check_value(const Mesh& mesh) {
  if (mesh.size() > kFewDevices) return;
  require(Mesh::parse(mesh.to_string()) == mesh, "a mesh's text reads back");
  require(Mesh::parse(mesh.to_short_string()) == mesh, "a mesh's short text reads back");
  require(mesh_from_proto(to_proto(mesh)) == mesh, "a mesh's proto reads back");
}

inline void check_value(const Layout& layout) {
  if (layout.mesh().size() > kFewDevices) return;
  require(Layout::parse(layout.to_string()) == layout, "a layout's text reads back");
  require(Layout::parse(layout.to_short_string()) == layout, "a layout's short text reads back");
  require(layout_from_proto(to_proto(layout)) == layout, "a layout's proto reads back");
  if (layout.type() == LayoutType::kEmpty) return;
  Dims shape;
  for (const Split& split : layout.splits()) {
    if (split.wildcard != Wildcard::kNone) return;
    const std::int64_t chunks =
        split.rule == SplitRule::kZigzag ? 2 * layout.num_shards(std::ssize(shape)) : 1;
    shape.push_back(split.fixed_size().value_or(11 * chunks));
    // It may have too many ranges to list, or not divide.
    if (split.rule == SplitRule::kCyclic && shape.back() > kFewDevices) return;
    if (chunks > 1 && (split.block > 1 || split.fixed_size())) return;
  }
  const ShardRanges last = layout.shard_ranges(shape, layout.mesh().num_positions() - 1);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    for (const Range& range : last[d]) {
      require(0 <= range.start && range.start < range.stop && range.stop <= shape[d],
              "a shard lies within its tensor");
    }
  }
}

/// What `read` accepts must survive every form of our own. Returns it, if there is a value.
template <class Read>
std::optional<std::invoke_result_t<Read>> check_reader(Read read) {
  std::optional<std::invoke_result_t<Read>> value;
  try {
    value = read();
  } catch (const InvalidArgument&) {
    return value;
  }
  check_value(*value);
  return value;
}

}  // namespace shardmesh::fuzz
