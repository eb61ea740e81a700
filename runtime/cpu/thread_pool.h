#pragma once

#include <cstddef>
#include <functional>

namespace shardmesh {

/// The threads that CPU work uses, the caller's included: SHARDMESH_NUM_THREADS, or else one for
/// each core that the process may run on, up to 16.
int num_cpu_threads();

/// Calls `work` with each index below `count`, on several threads, and returns when all are done.
/// `work` must not throw. While one caller has the threads, others, and nested calls, work
/// alone.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& work);

}  // namespace shardmesh
