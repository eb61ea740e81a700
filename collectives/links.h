#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "shardmesh/collectives/direct/gpu_memory.h"
#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/link_map.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/collectives/start/join.h"
#include "shardmesh/collectives/store/courier.h"
#include "shardmesh/core/fork.h"

namespace shardmesh {

class Communicator;
class Watchdog;

/// This process's communicators, what their links have in common, and the watch over their health.
/// Threads may share it.
class Links {
 public:
  /// Returns when all processes have made theirs.
  Links(const JobOptions& options, Membership membership);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  const LinkMap& map() const { return map_; }
  /// The same in all its processes, and in no other session.
  std::uint64_t id() const { return session_; }
  Monitor& monitor() { return monitor_; }
  std::int32_t self() const { return monitor_.topology().self; }
  std::string name(std::int32_t process) const { return rank_name(monitor_.topology(), process); }
  /// The one physical GPU that this process uses.
  int gpu() const { return map_.gpu(self()); }
  /// Whether this is a forked child, which has the session's memory but is not one of its ranks.
  bool inherited() const { return fork_count_ != fork_count(); }

  /// In this thread's channel, for two or more ascending `members`, this process among them.
  Communicator& communicator(const std::vector<std::int32_t>& members);

  direct::GpuMemory& gpu_memory() const { return *gpu_memory_; }
  nccl::JobLink& nccl() const { return *nccl_; }

  /// The link that this process uses for a peer's host memory, as far as it has found out.
  LinkChoice explain_host_link(std::int32_t peer) const;
  /// How often it has read or written the store, other than for data.
  std::int64_t store_requests() const;

  /// Waits for a GPU's work, with the deadline, and throws if a peer's failure has spoilt it.
  void wait(Marker& marker);
  /// Throws InvalidArgument if this thread is in the middle of a call.
  void check_not_in_call();
  /// Tells the peers, and closes the links. Later calls fail.
  void leave();

 private:
  friend class Communicator;

  /// Queues the write of a ticket from `Monitor::queue_call`. It needs the GPU's turn.
  void queue_receipt(std::uint32_t ticket, const QueuePtr& queue);
  /// Bounds the memory that rings take, by shrinking those that have not been used for longest.
  void note_use_of_rings(Communicator& user);

  LinkMap map_;
  Monitor monitor_;
  std::uint64_t session_;
  std::int64_t requests_to_meet_;
  std::uint32_t fork_count_ = fork_count();

  std::optional<direct::Doorway> doorway_;
  std::optional<Courier> courier_;  // For data.
  std::shared_ptr<FrameworkStore> framework_store_;

  /// Calls that queue work on the GPU take turns, which gives the work one order.
  LongMutex gpu_turn_;
  std::shared_ptr<direct::GpuMemory> gpu_memory_;
  char* receipts_on_gpu_ = nullptr;
  std::shared_ptr<nccl::JobLink> nccl_;

  mutable std::mutex mutex_;
  std::map<std::uint64_t, std::unique_ptr<Communicator>> communicators_;
  std::list<Communicator*> ring_users_;  // The latest first.
  std::string gloo_problem_;             // Why the last group that could not connect did not.
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace shardmesh
