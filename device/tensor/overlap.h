#pragma once

#include <span>
#include <string_view>

#include "shardmesh/device/dtensor.h"

namespace shardmesh {

/// Throws InvalidArgument if a destination is read-only, or shares a byte with itself, another
/// destination or a source. Views that only interleave, such as columns of one matrix, pass.
void check_destinations(std::string_view operation, std::span<const DTensor> sources,
                        std::span<const DTensor> destinations);

}  // namespace shardmesh
