#include "shardmesh/kernels/call/cuda/driver_api.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh::kernels {

DriverApi::DriverApi() {
  const GpuSupport& support = gpu_support();
  if (support.num_gpus == 0) fail<Unavailable>("a GPU is needed, but {}", support.problem);
  const SharedLibrary library({"libcuda.so.1"});
#define SHARDMESH_SPELL(name) #name
#define SHARDMESH_LOAD(name) library.load(name, SHARDMESH_SPELL(name));
  SHARDMESH_DRIVER_FUNCTIONS(SHARDMESH_LOAD)
#undef SHARDMESH_LOAD
#undef SHARDMESH_SPELL
  get_parameter = reinterpret_cast<decltype(get_parameter)>(library.find("cuFuncGetParamInfo"));
  check(cuInit(0), "cuInit");
}

const DriverApi& DriverApi::get() {
  static const DriverApi instance;
  return instance;
}

const char* DriverApi::describe(CUresult status) const {
  const char* text = nullptr;
  return cuGetErrorString(status, &text) == CUDA_SUCCESS ? text : "an unknown error";
}

void DriverApi::check(CUresult status, const char* call) const {
  if (status == CUDA_SUCCESS) return;
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    fail<OutOfMemory>("the GPU ran out of memory in {}; drop some tensors", call);
  }
  fail<DeviceError>("CUDA failed in {}: {}", call, describe(status));
}

}  // namespace shardmesh::kernels
