// Stands in for the CUDA back end in a build without the toolkit.

#include "shardmesh/core/error.h"
#include "shardmesh/runtime/gpu.h"
#include "shardmesh/runtime/host_blocks.h"
#include "shardmesh/runtime/sharing.h"

namespace shardmesh {

const GpuSupport& gpu_support() {
  static const auto* const support = new GpuSupport{
      .problem =
          "shardmesh was built without CUDA; install the CUDA toolkit and NCCL's header and "
          "build it again, or use a CPU mesh"};
  return *support;
}

std::vector<GpuInfo> list_gpus() { return {}; }

std::uint64_t gpus_in_reach(int /*ordinal*/) { return 0; }

std::unique_ptr<GpuSharing> make_gpu_sharing(int /*ordinal*/) {
  throw Unavailable(gpu_support().problem);
}

QueuePtr make_gpu_queue(int /*ordinal*/) { throw Unavailable(gpu_support().problem); }

std::unique_ptr<Backend> make_gpu_backend(int /*ordinal*/) {
  throw Unavailable(gpu_support().problem);
}

std::shared_ptr<char> allocate_pinned(int /*ordinal*/, std::int64_t /*bytes*/) {
  throw Unavailable(gpu_support().problem);
}

bool is_pinned(int /*ordinal*/, const char* /*start*/, std::int64_t /*bytes*/) { return false; }

}  // namespace shardmesh
