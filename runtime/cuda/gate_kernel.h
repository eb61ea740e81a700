#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "shardmesh/runtime/sharing.h"

namespace shardmesh::cuda {

/// `GpuSharing::gate`.
cudaError_t launch_gate(std::span<const GateFlags> peers, std::uint32_t* guard,
                        cudaStream_t stream);

/// Loading waits for running work, so it must come before a stream waits for a peer.
cudaError_t load_gate();

}  // namespace shardmesh::cuda
