#include "shardmesh/runtime/cuda/context.h"

#include <cuda.h>

#include <array>
#include <atomic>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/runtime/gpu.h"
#include "shardmesh/runtime/pinned.h"
#include "shardmesh/runtime/shared_library.h"

namespace shardmesh {
namespace {

const SharedLibrary& driver_library() {
  static const auto* const library = new SharedLibrary({"libcuda.so.1"});
  return *library;
}

struct Driver {
  CUresult (*get_current)(CUcontext*) = nullptr;
  CUresult (*set_current)(CUcontext) = nullptr;

  Driver() {
    driver_library().load(get_current, "cuCtxGetCurrent");
    driver_library().load(set_current, "cuCtxSetCurrent");
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

GpuSupport probe() {
  GpuSupport support{.toolkit_version = CUDART_VERSION};
  if (!driver_library()) {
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
                    properties.major * 10 + properties.minor});
  }
  return gpus;
}

namespace cuda {

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail<DeviceError>("CUDA failed in {}: {}{}", call, cudaGetErrorString(status),
                    status == cudaErrorInitializationError
                        ? "; a forked process cannot use its parent's GPU, so spawn it instead"
                        : "");
}

DeviceScope::DeviceScope(int ordinal) {
  static std::array<std::atomic<CUcontext>, kMostGpus> contexts;
  driver().get_current(&previous_);
  CUcontext wanted = contexts.at(ordinal);
  if (wanted == nullptr) {
    check(cudaSetDevice(ordinal), "cudaSetDevice");
    driver().get_current(&wanted);
    contexts[ordinal] = wanted;
  } else if (wanted != previous_) {
    driver().set_current(wanted);
  }
  switched_ = wanted != previous_;
}

DeviceScope::~DeviceScope() {
  if (switched_) driver().set_current(previous_);
}

bool record_context(cudaEvent_t event) {
  static const auto record =
      reinterpret_cast<CUresult (*)(CUcontext, CUevent)>(driver_library().find("cuCtxRecordEvent"));
  CUcontext context = nullptr;
  driver().get_current(&context);
  return record != nullptr && record(context, event) == CUDA_SUCCESS;
}

}  // namespace cuda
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

}  // namespace shardmesh
