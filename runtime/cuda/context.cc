#include "shardmesh/runtime/cuda/context.h"

#include <cuda.h>

#include <array>
#include <atomic>

#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh::cuda {
namespace {

struct ContextApi {
  CUresult (*get_current)(CUcontext*) = nullptr;
  CUresult (*set_current)(CUcontext) = nullptr;

  ContextApi() {
    driver_library().load(get_current, "cuCtxGetCurrent");
    driver_library().load(set_current, "cuCtxSetCurrent");
  }
};

const ContextApi& context_api() {
  static const ContextApi instance;
  return instance;
}

}  // namespace

const SharedLibrary& driver_library() {
  static const auto* const library = new SharedLibrary({"libcuda.so.1"});
  return *library;
}

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorStreamCaptureImplicit || status == cudaErrorStreamCaptureUnsupported ||
      status == cudaErrorStreamCaptureInvalidated) {
    fail<CaptureConflict>("CUDA failed in {}: {}; make this call after the graph's capture", call,
                          cudaGetErrorString(status));
  }
  fail<DeviceError>("CUDA failed in {}: {}{}", call, cudaGetErrorString(status),
                    status == cudaErrorInitializationError
                        ? "; a forked process cannot use its parent's GPU, so spawn it instead"
                        : "");
}

DeviceScope::DeviceScope(int ordinal) {
  static std::array<std::atomic<CUcontext>, kMostGpus> contexts;
  context_api().get_current(&previous_);
  CUcontext wanted = contexts.at(ordinal);
  if (wanted == nullptr) {
    check(cudaSetDevice(ordinal), "cudaSetDevice");
    context_api().get_current(&wanted);
    contexts[ordinal] = wanted;
  } else if (wanted != previous_) {
    context_api().set_current(wanted);
  }
  switched_ = wanted != previous_;
}

DeviceScope::~DeviceScope() {
  if (switched_) context_api().set_current(previous_);
}

bool record_context(cudaEvent_t event) {
  static const auto record =
      reinterpret_cast<CUresult (*)(CUcontext, CUevent)>(driver_library().find("cuCtxRecordEvent"));
  CUcontext context = nullptr;
  context_api().get_current(&context);
  return record != nullptr && record(context, event) == CUDA_SUCCESS;
}

std::optional<int> gpu_of(cudaStream_t stream) {
  static const auto get = reinterpret_cast<CUresult (*)(CUstream, CUdevice*)>(
      driver_library().find("cuStreamGetDevice"));
  CUdevice device = 0;
  if (get == nullptr || get(stream, &device) != CUDA_SUCCESS) return std::nullopt;
  return device;
}

}  // namespace shardmesh::cuda
