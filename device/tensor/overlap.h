#pragma once

#include <span>
#include <string_view>

#include "shardmesh/device/tensor/end.h"

namespace shardmesh {

/// Throws InvalidArgument if a destination is read-only, or shares a byte with itself, another
/// destination or a source. Arrays that only interleave, such as columns of one matrix, pass. Of a
/// view, only its own elements count.
void check_destinations(std::string_view operation, std::span<const End> sources,
                        std::span<const End> destinations);

}  // namespace shardmesh
