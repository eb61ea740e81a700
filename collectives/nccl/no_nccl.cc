// Stands in for the NCCL transports in a build without CUDA.

#include "shardmesh/collectives/library_info.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/core/error.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {

LibraryInfo nccl_info() { return {.problem = gpu_support().problem}; }

namespace nccl {

std::string unique_id() { throw Unavailable(nccl_info().problem); }

Transport& local_transport() { throw Unavailable(nccl_info().problem); }

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps it.
std::shared_ptr<JobTransport> make_transport(std::shared_ptr<Monitor> /*monitor*/, int /*gpu*/,
                                             const World& /*world*/) {
  throw Unavailable(nccl_info().problem);
}

CommunicatorInfo describe_communicator(void* /*communicator*/) {
  throw Unavailable(nccl_info().problem);
}

}  // namespace nccl
}  // namespace shardmesh
