#include "shardmesh/runtime/backend.h"

#include <array>
#include <atomic>
#include <mutex>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/fork.h"
#include "shardmesh/runtime/cpu/cpu_backend.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {
namespace {

// Never destroyed: tensors may outlive static destructors, and CUDA may be gone by then.
std::array<std::atomic<Backend*>, kMostGpus> gpu_backends;
std::atomic<std::uint32_t> forks_at_start{0};

Backend& start_gpu(int ordinal) {
  check_gpu(ordinal);
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (gpu_backends[ordinal] == nullptr) {
    gpu_backends[ordinal] = make_gpu_backend(ordinal).release();
    forks_at_start = fork_count();
  }
  return *gpu_backends[ordinal];
}

}  // namespace

void check_gpu(int ordinal) {
  const GpuSupport& support = gpu_support();
  if (support.num_gpus == 0) fail<Unavailable>("a GPU is needed, but {}", support.problem);
  if (ordinal < 0 || ordinal >= std::min(support.num_gpus, kMostGpus)) {
    fail<Unavailable>("GPU {} is needed, but this process sees {}; check CUDA_VISIBLE_DEVICES",
                      ordinal, support.num_gpus);
  }
}

Backend& backend(Memory memory) {
  if (!memory.is_gpu()) return cpu_backend();
  if (memory.ordinal >= 0 && memory.ordinal < kMostGpus) {
    if (Backend* started = gpu_backends[memory.ordinal]) return *started;
  }
  return start_gpu(memory.ordinal);
}

std::vector<Backend*> started_backends() {
  std::vector<Backend*> started = {&cpu_backend()};
  if (forks_at_start != fork_count()) return started;
  for (const auto& gpu : gpu_backends) {
    if (gpu != nullptr) started.push_back(gpu);
  }
  return started;
}

}  // namespace shardmesh
