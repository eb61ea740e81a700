// Stands in for the CUDA driver in a build without the toolkit.

#include "shardmesh/core/fail.h"
#include "shardmesh/kernels/call/driver.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh::kernels {

Driver& cuda_driver(int /*ordinal*/) {
  fail<Unavailable>("a GPU is needed, but {}", gpu_support().problem);
}

Driver& cuda_driver(Stream /*stream*/) { return cuda_driver(0); }

}  // namespace shardmesh::kernels
