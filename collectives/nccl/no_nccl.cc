// Stands in for the NCCL links in a build without CUDA.

#include "shardmesh/collectives/library_info.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/collectives/nccl/pair.h"
#include "shardmesh/core/error.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {

LibraryInfo nccl_info() { return {.problem = gpu_support().problem}; }

namespace nccl {

std::string unique_id() { throw Unavailable(nccl_info().problem); }

Link& local_link(const std::vector<std::int32_t>& /*gpus*/) {
  throw Unavailable(nccl_info().problem);
}

std::shared_ptr<JobLink> make_link(Standing& /*starting*/, int /*gpu*/, const Fixed& /*fixed*/) {
  throw Unavailable(nccl_info().problem);
}

std::unique_ptr<Pair> make_pair(int /*gpu*/, const std::string& /*id*/, bool /*sends*/) {
  throw Unavailable(nccl_info().problem);
}

CommunicatorInfo describe_communicator(void* /*communicator*/) {
  throw Unavailable(nccl_info().problem);
}

}  // namespace nccl
}  // namespace shardmesh
