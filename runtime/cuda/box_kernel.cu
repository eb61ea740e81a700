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

/// A block can load nothing until it has read its strip and then its job, and the data sweeps those
/// out of the cache. So each block has them fetched for later ones.
__device__ __forceinline__ void prefetch_table(const Launch& launch) {
  constexpr std::uint32_t kBlocksAhead = 768;
  constexpr std::uint32_t kSector = 32;
  constexpr std::uint32_t kSectors = 4;
  if (threadIdx.x > 2 * kSectors) return;
  const Strip next = strip_of(launch, blockIdx.x + kBlocksAhead);
  const void* part = launch.strips + launch.grid.strip(blockIdx.x + 2 * kBlocksAhead);
  if (threadIdx.x < 2 * kSectors) part = launch.views + next.first_view;
  if (threadIdx.x < kSectors) part = launch.jobs + next.job;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(part) +
                                                threadIdx.x % kSectors * kSector));
}

/// The kernel may start while the one before it on the stream is ending. Until this returns, it
/// must touch nothing but its table. It never lets the next kernel start sooner, since some read
/// their weights without waiting, and those may be its results.
__device__ __forceinline__ void await_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Seven blocks leave a thread 72 registers, the fewest with which nothing spills. A spill is a
// store to global memory by every thread, and a few of those cost a quarter of the bandwidth.
__global__ void __launch_bounds__(kThreads, 7) box_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ Vector shared[];
  const Work work = work_of(launch, blockIdx.x);
  prefetch_table(launch);
  await_earlier_kernel();
  if (launch.guard != nullptr && __ldca(launch.guard) != 0) return;
  run_tile(ThreadBlock{}, work, reinterpret_cast<char*>(shared));
}

}  // namespace

cudaError_t launch_kernel(const Launch& launch, std::uint32_t shared_bytes, bool starts_early,
                          cudaStream_t stream) {
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{launch.grid.num_blocks(), kThreads, shared_bytes, stream, &early,
                                  starts_early ? 1U : 0U};
  void* arguments[] = {const_cast<Launch*>(&launch)};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(box_kernel), arguments);
}

cudaError_t load_kernels(bool& may_start_early) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, box_kernel);
  may_start_early = attributes.ptxVersion >= 90;
  return status;
}

}  // namespace shardmesh::box
