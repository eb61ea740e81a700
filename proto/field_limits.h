#pragma once

#include <string_view>

/// Counts a serialized message's repeated fields before it is parsed, since two bytes of input can
/// cost fifty of memory. These throw InvalidArgument past the limits, and leave malformed bytes
/// for the parser to refuse.
namespace shardmesh {

void check_mesh_proto_limits(std::string_view bytes);
void check_layout_proto_limits(std::string_view bytes);

}  // namespace shardmesh
