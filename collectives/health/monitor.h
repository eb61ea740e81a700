#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardmesh/collectives/health/standing.h"

namespace shardmesh {

/// Where a GPU's streams say which calls they have finished, so that the watchdog can see it
/// without CUDA, whose calls may block. It is whole pages.
struct alignas(1 << 16) Receipts {
  std::atomic<std::uint32_t>& slot(std::uint32_t ticket) { return slots[ticket % slots.size()]; }
  bool has(std::uint32_t ticket) { return static_cast<std::int32_t>(slot(ticket) - ticket) >= 0; }

  std::array<std::atomic<std::uint32_t>, 1 << 14> slots{};
};

/// The health of a session as one process sees it: each communicator's Standing, and the work that
/// their calls have left on the GPU. A Watchdog feeds it. Threads may share it.
///
/// When a communicator fails, its unfinished GPU work is called off. If that work was to write
/// here, later calls may have passed the bad results on, so their communicators fail too.
class Monitor {
 public:
  /// `watched` says whether a Watchdog has a store through which to hear from the peers.
  Monitor(Topology topology, double timeout, double liveness, bool watched);

  const Topology& topology() const { return topology_; }
  std::vector<std::int32_t> everyone() const;
  double timeout() const { return timeout_; }
  double liveness() const { return liveness_; }
  bool watched() const { return watched_; }

  /// It lives as long as the monitor.
  Standing& standing(const std::string& channel, const std::vector<std::int32_t>& members);

  /// Notes that the latest call of `standing` queues work, which `writes` to this process's tensors
  /// or not. Its stream must write the result to its slot of `receipts` at the end.
  std::uint32_t queue_call(Standing& standing, bool writes);
  /// Likewise for a graph, which may be replayed at any time.
  void capture_call(Standing& standing, bool writes);
  const std::shared_ptr<Receipts>& receipts() const { return receipts_; }
  bool gpu_is_idle();

  // These three throw a failure that has left bad results, until a thread of its channel has heard.

  /// Waits for `done`, which is some work on the GPU, with the deadline.
  void wait_for_gpu(const std::function<bool()>& done);
  /// Waits until the peers have been seen to agree with this channel's calls.
  void await_agreement();
  void check_results();
  /// Throws, once, a failure that this channel's calls have met after they returned.
  void report();
  /// Such a failure of any channel.
  std::optional<std::string> take_unreported_failure();

  /// Fails every communicator, here alone, and all later ones.
  void close(const Failure& failure);
  bool is_closed();

 private:
  friend class Inquiry;
  friend class Standing;
  friend class Watchdog;

  using Untold = Standing::Untold;
  struct QueuedCall {
    Standing* standing;
    std::uint64_t number;  // In its log.
    std::uint32_t ticket;
    bool writes;
  };

  void raise_untold(Untold least);

  // The rest need the mutex.

  /// Fails `standing` if one of its members has left, and so will never make this call.
  void admit(Standing& standing, const Operation& operation);
  /// Has the watchdog tell the other members, unless they are sure to find out.
  void fail(Standing& standing, Failure failure, bool announce = true);
  void lose(std::int32_t process, const Failure& failure);
  void hear_broken(std::uint64_t communicator, const Failure& failure);
  bool is_over(const QueuedCall& call) const;
  /// Forgets the first queued calls that have ended well.
  void retire();
  bool has_work_on_gpu(const Standing& standing) const;
  std::string gpu_error(const Standing& standing) const;
  void wake_watchdog();

  Topology topology_;
  double timeout_;
  double liveness_;
  bool watched_;
  std::shared_ptr<Receipts> receipts_ = std::make_shared<Receipts>();
  std::atomic<bool> store_is_lost_{false};
  std::atomic<bool> any_failed_{false};

  std::mutex mutex_;
  std::condition_variable wake_;
  bool woken_ = false;
  bool dozing_ = false;  // The watchdog sleeps until its next heartbeat.
  std::map<std::uint64_t, Standing> standings_;
  std::map<std::string, const Standing*> latest_;  // That each channel has called.
  std::deque<QueuedCall> queued_;
  std::uint32_t tickets_ = 0;

  // What a communicator that is made later must know.
  std::map<std::int32_t, Failure> lost_;
  std::set<std::int32_t> left_;
  std::map<std::uint64_t, Failure> broken_;
  std::optional<Failure> closed_;

  // For the watchdog.
  std::vector<std::pair<std::uint64_t, Failure>> to_announce_;
  std::vector<std::function<void()>> to_abort_;
  std::string latest_failure_;
};

}  // namespace shardmesh
