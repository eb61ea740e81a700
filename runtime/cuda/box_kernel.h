#pragma once

#include <cuda_runtime_api.h>

#include "shardmesh/runtime/cuda/box_work.h"

namespace shardmesh::box {

/// Queues one thread block for each tile.
cudaError_t launch_kernel(const Launch& launch, std::uint32_t num_tiles, std::uint32_t shared_bytes,
                          cudaStream_t stream);

/// Loads the kernels into the current context. Loading waits for running kernels, so it must not
/// be left to a launch that a peer's kernel is waiting for.
cudaError_t load_kernels();

}  // namespace shardmesh::box
