#pragma once

#include <span>
#include <vector>

#include "shardmesh/device/dtensor.h"

namespace shardmesh::checkpoint {

bool has_elements_here(const DTensor& tensor);

/// For each tensor, the place of the first one that is the same elements of this process's memory,
/// as tied weights are. One with no element here gets its own.
std::vector<std::size_t> first_in_same_memory(std::span<const DTensor> tensors);

}  // namespace shardmesh::checkpoint
