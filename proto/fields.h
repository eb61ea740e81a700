#pragma once

#include <functional>
#include <string_view>

namespace shardmesh {

/// Calls `visit` with the number and the bytes of each field of a serialized message, and builds
/// nothing. A field that has no length comes as one packed integer. It stops at malformed bytes,
/// which the parser will refuse.
void for_each_field(std::string_view message,
                    const std::function<void(int, std::string_view)>& visit);

}  // namespace shardmesh
