#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/job_options.h"
#include "shardmesh/collectives/transport.h"
#include "shardmesh/core/fork.h"

namespace shardmesh {

class Watchdog;
namespace nccl {
class JobTransport;
}

/// This process's connection to the others. Threads may share it, and take turns with `mutex()`.
class Job {
 public:
  /// Returns when all processes have met. Throws InvalidArgument, Unavailable or Timeout.
  explicit Job(const JobOptions& options);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  const Topology& topology() const { return monitor_->topology(); }
  Monitor& monitor() const { return *monitor_; }
  /// The one physical GPU that a process of a job of several uses.
  int gpu() const { return gpu_; }
  /// Whether this is a forked child, which has the job's memory but is not one of its ranks.
  bool inherited() const { return fork_count_ != fork_count(); }

  /// Held while asking for a transport or using one, and from an operation's announcement on.
  LongMutex& mutex() { return mutex_; }
  /// MPI if it joins all of `members`, or else the store. Throws Unavailable if there is neither.
  Transport& host_transport(const std::vector<std::int32_t>& members) const;
  Transport& gpu_transport() const;
  /// After a call of that transport has thrown: see `JobTransport::settle`.
  void settle_gpu_transport() const;

  /// Tells the peers, and releases the communicators. Later operations fail.
  void leave();

 private:
  void check_usable() const;

  std::shared_ptr<Monitor> monitor_;
  int gpu_ = 0;
  std::uint32_t fork_count_ = fork_count();
  LongMutex mutex_;
  std::vector<bool> in_mpi_world_;
  std::unique_ptr<Transport> mpi_;
  std::unique_ptr<Transport> through_store_;
  std::shared_ptr<nccl::JobTransport> nccl_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace shardmesh
