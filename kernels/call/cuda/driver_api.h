#pragma once

#include <cuda.h>

#include "shardmesh/runtime/shared_library.h"

namespace shardmesh::kernels {

// cuda.h turns some of these names into those of their later versions, here as everywhere.
#define SHARDMESH_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent)                  \
  X(cuCtxGetDevice)                   \
  X(cuCtxSetCurrent)                  \
  X(cuCtxSynchronize)                 \
  X(cuDeviceGet)                      \
  X(cuDeviceGetAttribute)             \
  X(cuDeviceGetName)                  \
  X(cuDevicePrimaryCtxRetain)         \
  X(cuEventCreate)                    \
  X(cuEventDestroy)                   \
  X(cuEventElapsedTime)               \
  X(cuEventQuery)                     \
  X(cuEventRecord)                    \
  X(cuFuncGetAttribute)               \
  X(cuFuncSetAttribute)               \
  X(cuFuncSetCacheConfig)             \
  X(cuGetErrorString)                 \
  X(cuInit)                           \
  X(cuLaunchKernelEx)                 \
  X(cuMemAllocAsync)                  \
  X(cuMemFreeAsync)                   \
  X(cuMemcpyAsync)                    \
  X(cuMemsetD8Async)                  \
  X(cuModuleGetFunction)              \
  X(cuModuleLoadDataEx)               \
  X(cuModuleUnload)                   \
  X(cuStreamGetCtx)                   \
  X(cuStreamIsCapturing)              \
  X(cuStreamSynchronize)              \
  X(cuTensorMapEncodeTiled)           \
  X(cuThreadExchangeStreamCaptureMode)

/// The driver's functions, loaded on first use.
struct DriverApi {
  /// Throws Unavailable.
  static const DriverApi& get();

  /// Throws DeviceError or OutOfMemory, naming `call`, unless `status` is success.
  void check(CUresult status, const char* call) const;
  const char* describe(CUresult status) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name.
#define SHARDMESH_DECLARE(name) decltype(&::name) name = nullptr;
  SHARDMESH_DRIVER_FUNCTIONS(SHARDMESH_DECLARE)
#undef SHARDMESH_DECLARE
  /// Null before CUDA 12.4.
  CUresult (*get_parameter)(CUfunction, size_t index, size_t* offset, size_t* size) = nullptr;

 private:
  DriverApi();
};

}  // namespace shardmesh::kernels
