#include <algorithm>

#include "shardmesh/runtime/cuda/gate_kernel.h"

namespace shardmesh::cuda {
namespace {

struct Peers {
  GateFlags flags[kMostGateFlags];
};

// One thread for each peer. A peer that gives up sets `broken` and then looks at `to_set`, so with
// the fence at least one of the two sees the other.
__global__ void gate_kernel(const __grid_constant__ Peers peers, std::uint32_t* guard) {
  using Flag = volatile std::uint32_t;
  const GateFlags& own = peers.flags[threadIdx.x];
  if (own.to_set != nullptr) {
    *static_cast<Flag*>(own.to_clear) = 0;
    *static_cast<Flag*>(own.to_set) = 1;
    __threadfence_system();
  }
  if (__syncthreads_or(*static_cast<Flag*>(own.broken) | *guard) == 0) return;
  *static_cast<Flag*>(own.broken) = 1;
  *guard = 1;
}

}  // namespace

cudaError_t launch_gate(std::span<const GateFlags> peers, std::uint32_t* guard,
                        cudaStream_t stream) {
  Peers all;
  std::copy(peers.begin(), peers.end(), all.flags);
  void* arguments[] = {&all, &guard};
  return cudaLaunchKernel(gate_kernel, 1, static_cast<unsigned>(peers.size()), arguments, 0,
                          stream);
}

cudaError_t load_gate() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, gate_kernel);
}

}  // namespace shardmesh::cuda
