#pragma once

#include <cstdint>
#include <span>

#include "shardmesh/kernels/call.h"
#include "shardmesh/runtime/memory.h"

#pragma GCC visibility push(default)
namespace shardmesh::kernels {

/// GPU memory that the caller keeps alive, and orders on the stream.
struct BufferRef {
  void* data = nullptr;
  std::uint64_t bytes = UINT64_MAX;  ///< If it is unknown, nothing is checked against it.
};

/// Queues a call on a stream of the GPU with that CUDA number. Each array or descriptor parameter
/// takes the next buffer. Blocks only to load code and to tune, the first time. Throws
/// InvalidArgument before anything is written.
void launch(const AnyCall& call, std::span<const BufferRef> buffers, int gpu, Stream stream = {});

/// 10 * major + minor. Throws Unavailable.
int get_compute_capability(int gpu);

/// What the runtime that all kernels share holds. The first launch starts it.
struct RuntimeStats {
  bool started = false;
  std::int64_t modules = 0;       ///< Loaded now.
  std::int64_t launches = 0;      ///< Without those of tuning.
  std::int64_t tunings = 0;       ///< Of autotuned calls.
  std::int64_t compilations = 0;  ///< Of CUDA source.
};
RuntimeStats kernel_runtime_stats();

/// Waits for launched kernels, unloads their code, and forgets what was compiled and tuned. Calls
/// and packages stay valid, and their next launch starts a new runtime. CUDA's context, which other
/// libraries share, stays as it is; so does code that a CUDA graph has captured.
void dispose_shared_kernel_runtime();

}  // namespace shardmesh::kernels
#pragma GCC visibility pop
