#include "shardmesh/runtime/gpu.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/cuda/context.h"

namespace shardmesh {
namespace {

GpuSupport probe() {
  GpuSupport support{.toolkit_version = CUDART_VERSION};
  if (!cuda::driver_library()) {
    support.problem = "no NVIDIA driver was found (libcuda.so.1); install one, or use a CPU mesh";
    return support;
  }
  cudaDriverGetVersion(&support.driver_version);
  const cudaError_t status = cudaGetDeviceCount(&support.num_gpus);
  if (status == cudaSuccess && support.num_gpus > 0) return support;
  support.num_gpus = 0;
  if (status == cudaErrorInsufficientDriver) {
    support.problem = fmt::format(
        "the NVIDIA driver supports CUDA {} and this build needs {}; update the driver, or build "
        "with an older toolkit",
        support.driver_version / 1000, CUDART_VERSION / 1000);
  } else {
    support.problem = fmt::format(
        "the NVIDIA driver offers none ({}); check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES, or use a CPU mesh",
        cudaGetErrorString(status));
  }
  return support;
}

}  // namespace

const GpuSupport& gpu_support() {
  static const auto* const support = new GpuSupport(probe());
  return *support;
}

std::vector<GpuInfo> list_gpus() {
  std::vector<GpuInfo> gpus;
  for (int ordinal = 0; ordinal < gpu_support().num_gpus; ++ordinal) {
    cudaDeviceProp properties{};
    cuda::check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
    gpus.push_back({properties.name, static_cast<std::int64_t>(properties.totalGlobalMem),
                    properties.major * 10 + properties.minor,
                    std::string(properties.uuid.bytes, sizeof(properties.uuid.bytes))});
  }
  return gpus;
}

std::uint64_t gpus_in_reach(int ordinal) {
  std::uint64_t bits = 0;
  for (int other = 0; other < std::min(gpu_support().num_gpus, kMostGpus); ++other) {
    int can = 1;
    if (other != ordinal) {
      cuda::check(cudaDeviceCanAccessPeer(&can, ordinal, other), "cudaDeviceCanAccessPeer");
    }
    bits |= static_cast<std::uint64_t>(can) << other;
  }
  return bits;
}

}  // namespace shardmesh
