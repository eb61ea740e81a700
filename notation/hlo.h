#pragma once

#include <string>
#include <string_view>

#include "shardmesh/layout/layout.h"
#include "shardmesh/notation/context.h"

/// Layouts as the text of XLA's HloSharding. Both throw InvalidArgument, saying why, for what the
/// other side cannot express.
namespace shardmesh {

/// "{devices=[4,2]<=[2,4]T(1,0)}" or, under Numbering::kDevices, "{devices=[4,2]0,4,1,5,2,6,3,7}".
std::string to_hlo(const Layout& layout, const NotationContext& context = {});

/// Reads the iota and explicit forms, "{replicated}", "{unreduced}" and "{maximal device=3}".
/// With no mesh in the context, makes one that fits, with axes "a0", "a1" and so on.
Layout parse_hlo(std::string_view text, const NotationContext& context = {});

}  // namespace shardmesh
