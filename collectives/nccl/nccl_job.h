#pragma once

#include <memory>
#include <string>

#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/transport.h"

/// All of these throw Unavailable where NCCL is missing.
namespace shardmesh::nccl {

/// A new id, from which processes make a communicator. NCCL listens for them in this process.
std::string unique_id();

/// Between the GPUs of this process. `begin` takes their ordinals as the group, and a GPU may send
/// to itself. Threads must take turns with it.
Transport& local_transport();

/// Between processes that each have one GPU.
class JobTransport : public Transport {
 public:
  /// For the watchdog: what has gone wrong in the background, or nothing.
  virtual std::string error() = 0;
  /// Ends the kernels in flight, in the background. A borrowed communicator is left alone.
  virtual void abort() = 0;
  /// For a call that has thrown and failed the job. NCCL may go on with it in the background, so
  /// this waits, for a few seconds at most, until it can queue nothing more on the call's memory.
  virtual void settle() = 0;
};

/// A communicator of all processes, for a job with no store through which to make others.
struct World {
  std::string id;            ///< To make one from, at once; or else:
  void* borrowed = nullptr;  ///< The caller's `ncclComm_t`.
};

/// Without a `world`, it loads nothing until it is used, and makes a communicator for each group.
std::shared_ptr<JobTransport> make_transport(std::shared_ptr<Monitor> monitor, int gpu,
                                             const World& world);

struct CommunicatorInfo {
  int rank;
  int size;
  int gpu;
};
CommunicatorInfo describe_communicator(void* communicator);

}  // namespace shardmesh::nccl
