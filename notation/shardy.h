#pragma once

#include <string>
#include <string_view>

#include "shardmesh/layout/layout.h"
#include "shardmesh/notation/context.h"

/// Layouts as Shardy's text. Everything here throws InvalidArgument, saying why, for what the other
/// side cannot express.
namespace shardmesh {

/// Two lines: `sdy.mesh @mesh = <["x"=2, "y"=4]>` and `#sdy.sharding<@mesh, [{"x"}, {}]>`.
/// Under Numbering::kDevices the mesh lists its `device_ids` where they are not 0, 1, 2, ...
std::string to_shardy(const Layout& layout, const NotationContext& context = {});

/// Reads one sharding. Its mesh is declared before it, written inside it, or the context's.
Layout parse_shardy(std::string_view text, const NotationContext& context = {});

/// Reads an `sdy.mesh` declaration.
Mesh parse_shardy_mesh(std::string_view text);

}  // namespace shardmesh
