#pragma once

#include <cstdint>
#include <memory>

namespace shardmesh {

/// Page-locked host memory, which every GPU's copies and kernels can use at the same address.
/// `ordinal` is a GPU that the process uses anyway. Keep the memory until queued work is done with
/// it. Throws OutOfMemory.
std::shared_ptr<char> allocate_pinned(int ordinal, std::int64_t bytes);

}  // namespace shardmesh
