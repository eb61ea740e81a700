#pragma once

#include "shardmesh/runtime/backend.h"

namespace shardmesh {

/// Host memory. Its programs run on the calling thread and the thread pool, and return when done.
Backend& cpu_backend();

/// Asks for huge pages in a large block that has yet to be written. They take 512 times fewer
/// faults.
void prefer_huge_pages(void* block, std::int64_t bytes);

/// Its `compile`, for a part of some work that writes `whole_bytes` in all. That size decides
/// whether the result is worth keeping in the cache.
std::unique_ptr<Program> compile_part(std::vector<BoxOp> ops, std::int64_t whole_bytes);

}  // namespace shardmesh
