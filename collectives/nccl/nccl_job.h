#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardmesh/collectives/health/standing.h"
#include "shardmesh/collectives/link.h"

/// All of these throw Unavailable where NCCL is missing.
namespace shardmesh::nccl {

/// A new id, from which processes make a communicator. NCCL listens for them in this process.
std::string unique_id();

/// Between some GPUs of this process, which may also send to themselves. Threads must take turns,
/// from this call to their last use of its result.
Link& local_link(const std::vector<std::int32_t>& gpus);

/// Between processes that each have a GPU of their own. It serves all of a session's communicators,
/// one call at a time, and keeps NCCL's apart for each.
class JobLink : public Link, public Collectives {
 public:
  /// Sends a message to the group's first process, whose function makes one answer for all.
  using Consult = std::function<std::string(
      const std::string&, const std::function<std::string(const std::vector<std::string>&)>&)>;

  /// Precedes a call's messages and collectives, which `group` makes among itself. Their work must
  /// end on `queue`.
  virtual void begin(Standing& standing, const std::vector<std::int32_t>& group,
                     const QueuePtr& queue, const Consult& consult) = 0;
  /// For the watchdog: what has gone wrong in the background, or nothing.
  virtual std::string error(const Standing& standing) = 0;
  /// Ends its kernels in flight, in the background. A borrowed communicator is left alone.
  virtual void abort(const Standing& standing) = 0;
  /// For a call that has thrown and failed. NCCL may go on with it in the background, so
  /// this waits, for a few seconds at most, until it can queue nothing more on the call's memory.
  virtual void settle(const Standing& standing) = 0;
};

/// The one communicator of a job with no store through which to make others.
struct Fixed {
  std::vector<std::int32_t> processes;  ///< Empty if there is a store.
  std::string id;                       ///< To make it from, at once; unless there is:
  void* borrowed = nullptr;             ///< The caller's `ncclComm_t`.
};

/// With a store, it loads nothing until it is used, and makes a communicator for each group.
std::shared_ptr<JobLink> make_link(Standing& starting, int gpu, const Fixed& fixed);

struct CommunicatorInfo {
  int rank;
  int size;
  int gpu;
};
CommunicatorInfo describe_communicator(void* communicator);

}  // namespace shardmesh::nccl
