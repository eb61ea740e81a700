#include "shardmesh/runtime/host_blocks.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/runtime/cuda/context.h"

namespace shardmesh {

std::shared_ptr<char> allocate_pinned(int ordinal, std::int64_t bytes) {
  const cuda::DeviceScope scope(ordinal);
  const cuda::OutsideCapture outside;
  void* block = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&block, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail<OutOfMemory>("cannot pin {} of host memory; free some, or raise 'ulimit -l'",
                      format_bytes(bytes));
  }
  cuda::check(status, "cudaHostAlloc");
  return {static_cast<char*>(block), [ordinal](char* pinned) {
            const cuda::DeviceScope on_gpu(ordinal);
            const cuda::OutsideCapture relaxed;
            cudaFreeHost(pinned);
          }};
}

bool is_pinned(int ordinal, const char* start, std::int64_t bytes) {
  const cuda::DeviceScope scope(ordinal);
  const auto is_locked = [](const char* byte) {
    cudaPointerAttributes attributes{};
    cuda::check(cudaPointerGetAttributes(&attributes, byte), "cudaPointerGetAttributes");
    return attributes.type == cudaMemoryTypeHost;
  };
  return is_locked(start) && is_locked(start + bytes - 1);
}

}  // namespace shardmesh
