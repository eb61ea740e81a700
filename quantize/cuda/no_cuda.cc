// Stands in for the kernels in a build without the toolkit.

#include "shardmesh/core/error.h"
#include "shardmesh/quantize/kernel.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh::quantize {

std::unique_ptr<Kernel> gpu_kernel(int /*ordinal*/, const Tasks& /*tasks*/) {
  throw Unavailable(gpu_support().problem);
}

}  // namespace shardmesh::quantize
