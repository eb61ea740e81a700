#include "shardmesh/runtime/cuda/box_kernel.h"
#include "shardmesh/runtime/cuda/box_paths.h"

namespace shardmesh::box {
namespace {

struct ThreadBlock {
  template <class Step>
  __device__ __forceinline__ void each(Step step) const {
    step(threadIdx.x);
  }
  __device__ __forceinline__ void sync() const { __syncthreads(); }
};

// Seven blocks leave a thread 72 registers, the fewest with which nothing spills. A spill is a
// store to global memory by every thread, and a few of those cost a quarter of the bandwidth.
__global__ void __launch_bounds__(kThreads, 7) box_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ Vector shared[];
  const Work work = work_of(launch, blockIdx.x);
  if (launch.guard != nullptr && __ldg(launch.guard) != 0) return;
  run_tile(ThreadBlock{}, work, reinterpret_cast<char*>(shared));
}

}  // namespace

cudaError_t launch_kernel(const Launch& launch, std::uint32_t num_tiles, std::uint32_t shared_bytes,
                          cudaStream_t stream) {
  void* arguments[] = {const_cast<Launch*>(&launch)};
  return cudaLaunchKernel(box_kernel, num_tiles, kThreads, arguments, shared_bytes, stream);
}

cudaError_t load_kernels() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, box_kernel);
}

}  // namespace shardmesh::box
