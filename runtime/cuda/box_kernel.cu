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

__global__ void __launch_bounds__(kThreads, 4)
    vector_kernel(const __grid_constant__ Launch launch) {
  __shared__ Strands strands;
  run_vectors(ThreadBlock{}, work_of(launch, blockIdx.x), strands);
}

__global__ void __launch_bounds__(kThreads, 4) box_kernel(const __grid_constant__ Launch launch) {
  __shared__ Shared shared;
  run_any(ThreadBlock{}, work_of(launch, blockIdx.x), shared);
}

}  // namespace

cudaError_t launch_kernel(const Launch& launch, std::uint32_t num_tiles, bool only_vectors,
                          cudaStream_t stream) {
  void* arguments[] = {const_cast<Launch*>(&launch)};
  return cudaLaunchKernel(only_vectors ? vector_kernel : box_kernel, num_tiles, kThreads, arguments,
                          0, stream);
}

cudaError_t load_kernels() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, vector_kernel);
  return status != cudaSuccess ? status : cudaFuncGetAttributes(&attributes, box_kernel);
}

}  // namespace shardmesh::box
