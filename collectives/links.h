#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "shardmesh/collectives/direct/gpu_link.h"
#include "shardmesh/collectives/gloo/gloo_link.h"
#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/link_map.h"
#include "shardmesh/collectives/mpi/mpi_job.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/collectives/start/join.h"
#include "shardmesh/core/fork.h"

namespace shardmesh {

class Watchdog;

/// This process's open links to the others of a session, and the watch over their health. Threads
/// may share it. A link may be used only in a `Communicator::Call`, which holds its turn.
class Links {
 public:
  /// Returns when all processes have opened theirs.
  Links(const JobOptions& options, Membership membership);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  const LinkMap& map() const { return map_; }
  Monitor& monitor() const { return *monitor_; }
  std::int32_t self() const { return monitor_->topology().self; }
  std::string name(std::int32_t process) const { return rank_name(monitor_->topology(), process); }
  /// The one physical GPU that this process uses.
  int gpu() const { return map_.gpu(self()); }
  std::size_t num_neighbours() const { return near_turns_.size(); }
  /// Whether this is a forked child, which has the session's memory but is not one of its ranks.
  bool inherited() const { return fork_count_ != fork_count(); }

  /// Taken in this order, and the first by ascending process.
  LongMutex& near_turn(std::int32_t neighbour) { return near_turns_.at(neighbour); }
  LongMutex& far_turn() { return far_turn_; }
  LongMutex& gpu_turn() { return gpu_turn_; }

  direct::Neighbours& neighbours() const { return *neighbours_; }
  direct::GpuLink& gpu_link() const { return *gpu_link_; }
  /// Shared memory, MPI or the store.
  HostLink& host(LinkKind kind) const;
  mpi::Link& mpi() const { return *mpi_; }
  GlooLinks& gloo() const { return *gloo_; }
  nccl::JobLink& nccl() const { return *nccl_; }

  /// The link that this process uses for a peer's host memory, as far as it has found out.
  LinkChoice explain_host_link(std::int32_t peer) const;

  /// Waits for a GPU's work, with the deadline, and throws if a peer's failure has spoilt it.
  void wait(Marker& marker) const;
  /// Throws InvalidArgument if this thread is in the middle of a call.
  void check_not_in_call();
  /// Tells the peers, and closes the links. Later calls fail.
  void leave();

 private:
  std::vector<LongMutex*> all_turns();

  LinkMap map_;
  std::shared_ptr<Monitor> monitor_;
  std::uint32_t fork_count_ = fork_count();
  std::map<std::int32_t, LongMutex> near_turns_;
  LongMutex far_turn_;
  LongMutex gpu_turn_;
  std::map<std::int32_t, bool> reads_in_place_;  // By neighbour, as of start-up.

  std::unique_ptr<direct::Neighbours> neighbours_;
  std::shared_ptr<direct::GpuLink> gpu_link_;
  std::unique_ptr<mpi::Link> mpi_;
  std::unique_ptr<GlooLinks> gloo_;
  std::unique_ptr<HostLink> store_;
  std::shared_ptr<nccl::JobLink> nccl_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace shardmesh
