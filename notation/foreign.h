#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "shardmesh/layout/layout.h"
#include "shardmesh/notation/context.h"

/// What the conversions to and from other systems share. `system` starts each message.
namespace shardmesh::foreign {

/// The context's mesh. Throws InvalidArgument if there is none.
const Mesh& need_mesh(std::string_view system, const NotationContext& context);

/// The tensor's rank, for text that mentions `least` dimensions and may leave out later ones.
std::int64_t rank_of(std::string_view system, std::int64_t least, const NotationContext& context);

/// A mesh in this process whose device at position p has index `numbers[p]`.
Mesh numbered_mesh(std::vector<MeshAxis> axes, const Dims& numbers, std::string_view type = "CPU");

/// The size of a dimension, if the context or the split fixes it.
std::optional<std::int64_t> known_size(const Split& split, std::int64_t dim,
                                       const NotationContext& context);

/// Throws InvalidArgument: `system` cannot express `layout`, because of `reason`.
[[noreturn]] void refuse(std::string_view system, const Layout& layout, std::string_view reason);

/// Refuses a layout that is not on a mesh with axes, or that does not fit the context's shape.
void check_tiled(std::string_view system, const Layout& layout, const NotationContext& context);

/// Refuses a dimension unless cutting it by `rule` alone places the same data.
void check_plain(std::string_view system, const Layout& layout, std::int64_t dim, SplitRule rule,
                 const NotationContext& context);

/// Refuses what XLA's model lacks: all but ceil-sized tiles and a pending sum.
void check_xla(std::string_view system, const Layout& layout, const NotationContext& context);

/// The layout that XLA means by these splits. Their rule is flat only where that may matter.
Layout xla_layout(std::string_view system, std::vector<Split> splits, const Mesh& mesh,
                  Partial partial, const NotationContext& context);

}  // namespace shardmesh::foreign
