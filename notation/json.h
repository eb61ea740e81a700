#pragma once

#include <string_view>

#include "shardmesh/core/json.h"
#include "shardmesh/layout/layout.h"
#include "shardmesh/notation/context.h"

namespace shardmesh {

/// The JSON form, which `docs/notations.md` defines. Loses nothing.
JsonText to_json(const Mesh& mesh);
JsonText to_json(const Layout& layout);

/// These refuse unknown and repeated keys. A layout with no "mesh" is on the context's.
Mesh parse_json_mesh(std::string_view text);
Layout parse_json(std::string_view text, const NotationContext& context = {});

}  // namespace shardmesh
