// Stands in for the kernel in a build without the toolkit.

#include "shardmesh/core/error.h"
#include "shardmesh/generate/generate.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {

std::int64_t generate_on_gpu(const Generator& /*generator*/,
                             std::span<const GeneratedBox> /*boxes*/, int /*ordinal*/,
                             const QueuePtr& /*queue*/) {
  throw Unavailable(gpu_support().problem);
}

}  // namespace shardmesh
