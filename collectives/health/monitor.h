#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/collectives/operation.h"
#include "shardmesh/plan/placement.h"

namespace shardmesh {

/// "rank 2", or "rank 2 of job 'trainer'" where several jobs have joined.
std::string rank_name(const Topology& topology, std::int32_t process);

struct Failure {
  enum class Kind : std::uint8_t { kOther, kTimeout, kDisagreement };

  Kind kind = Kind::kOther;
  std::string message;  ///< Reads the same on every rank.
};

/// One communicator's health. Its Monitor guards all but `members`.
struct Standing {
  std::vector<std::int32_t> members;  ///< Ascending.
  std::optional<Failure> failure;     ///< That of a member which is lost.
  int calls_running = 0;
  std::uint64_t last_queued = 0;  ///< Numbers its last call that left work on a GPU; 0 once ended.
};

/// The health of a session as one process sees it. It puts a deadline on every wait, and a Watchdog
/// feeds it. Threads may share it.
///
/// A peer that dies or fails is *lost*, and with it the communicators that it is in. This process
/// fails too only if it was *engaged* with that peer: in a call with it, or waiting for the GPU
/// work of one. Its links may then be in any state, so all its later calls fail.
class Monitor {
 public:
  /// `watched` says whether a Watchdog has a store through which to hear from the peers.
  Monitor(Topology topology, double timeout, bool watched);

  const Topology& topology() const { return topology_; }
  double timeout() const { return timeout_; }

  /// It lives as long as the monitor.
  Standing& standing(const std::vector<std::int32_t>& members);
  /// Throws this process's failure, or else the communicator's.
  void check(const Standing& standing);
  /// Makes that check, and logs a call for the watchdog to compare with the peers', unless it is
  /// null. `confirmed` says that the links compare it themselves before any data moves.
  void begin_call(Standing& standing, const OperationPtr& operation, bool confirmed);
  /// How long the call's work may outlast it.
  enum class Leaves : std::uint8_t { kNothing, kQueuedWork, kGraph };
  void end_call(Standing& standing, Leaves leaves);
  /// Runs `finish`, which waits for all queued work, and notes that earlier calls have ended.
  void settle(const std::function<void()>& finish);
  bool is_engaged_with(const std::vector<std::int32_t>& processes);
  /// Waits until the peers have been seen to make the same calls so far.
  void await_agreement();

  /// Throws this process's failure, if it has failed.
  void check();
  /// Waits for `done`, and fails at the deadline. With `on_peers`, the wait is for news from the
  /// watchdog, which then looks more often.
  void wait(std::string_view what, const std::function<bool()>& done, bool on_peers = false);
  /// Fails this process, unless it has already. The peers that it is engaged with fail too, as do
  /// the members of `about_to_call`.
  void fail(Failure failure, const Standing* about_to_call = nullptr);
  /// For a link's error, which a peer's death often causes: waits for the watchdog to find the rank
  /// at fault, and throws.
  [[noreturn]] void blame(const std::string& symptom);
  /// For a link that has found `peer` in another call than `operation`.
  [[noreturn]] void disagree(const Operation& operation, const std::string& peer);
  bool failed() const { return failed_; }
  /// Whether this process or the communicator has.
  bool failed(const Standing& standing);
  /// This process's failure, if no call has thrown it.
  std::optional<std::string> unreported_failure();
  /// For a caller that throws the failure's cause itself.
  void mark_reported() { reported_ = true; }

 private:
  friend class Watchdog;

  void lose(std::int32_t process, const Failure& failure);
  void wake_watchdog();

  Topology topology_;
  double timeout_;
  bool watched_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> reported_{false};
  std::atomic<int> waiters_on_peers_{0};
  std::atomic<std::uint64_t> num_agreed_{0};

  std::mutex mutex_;
  std::condition_variable wake_;
  bool woken_ = false;
  std::map<std::vector<std::int32_t>, Standing> standings_;
  std::map<std::int32_t, Failure> lost_;
  std::vector<OperationPtr> new_calls_;
  std::uint64_t num_calls_ = 0;
  std::uint64_t num_to_agree_ = 0;
  std::uint64_t num_queued_ = 0;
  Failure failure_;
  std::set<std::int32_t> affected_;  // By that failure.
  std::string symptom_;
  std::string diagnosis_;  // The watchdog's latest view of who is silent or behind.
};

}  // namespace shardmesh
