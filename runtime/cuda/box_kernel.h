#pragma once

#include <cuda_runtime_api.h>

#include "shardmesh/runtime/cuda/box_work.h"

namespace shardmesh::box {

/// With `starts_early`, it reads its table while the kernel before it is ending.
cudaError_t launch_kernel(const Launch& launch, std::uint32_t shared_bytes, bool starts_early,
                          cudaStream_t stream);

/// Loads the kernels into the current context. Loading waits for running kernels, so it must not
/// be left to a launch that a peer's kernel is waiting for. Only code for Hopper or later
/// may start early.
cudaError_t load_kernels(bool& may_start_early);

}  // namespace shardmesh::box
