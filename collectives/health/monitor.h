#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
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

/// A job's health as one process sees it: puts a deadline on every wait, and turns the first
/// failure anywhere into an error everywhere. A Watchdog feeds it. Threads may share it.
class Monitor {
 public:
  /// `watched` says whether a Watchdog has a store through which to hear from the peers.
  Monitor(Topology topology, double timeout, bool watched);

  const Topology& topology() const { return topology_; }
  double timeout() const { return timeout_; }
  bool watched() const { return watched_; }

  /// Logs a call, for the watchdog to compare with the peers'. `confirmed` says that the transport
  /// compares it by itself before any data moves.
  void announce(const OperationPtr& operation, bool confirmed);
  /// Waits until the peers have been seen to make the same calls so far.
  void await_verdict();

  /// Throws the job's failure, if it has failed.
  void check();
  /// Waits for `done`, and fails the job at the deadline. With `on_peers`, the wait is for news
  /// from the watchdog, which then looks more often.
  void wait(std::string_view what, const std::function<bool()>& done, bool on_peers = false);
  /// Fails the job, unless it has already. Peers hear of it.
  void fail(Failure failure);
  /// For a transport's error, which a peer's death often causes: waits for the watchdog to find
  /// the rank at fault, and throws.
  [[noreturn]] void blame(const std::string& symptom);
  bool failed() const { return failed_; }
  /// The failure, if no call has thrown it.
  std::optional<std::string> unreported_failure();
  /// For a caller that throws the failure's cause itself.
  void mark_reported() { reported_ = true; }

  /// Publishes a small value for the peers, for the rest of the job.
  void post_note(std::uint64_t key, std::string value);
  std::string await_note(std::int32_t process, std::uint64_t key);

 private:
  friend class Watchdog;
  using Notes = std::map<std::uint64_t, std::string>;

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
  std::vector<OperationPtr> new_calls_;
  std::uint64_t num_calls_ = 0;
  std::uint64_t num_to_agree_ = 0;
  Failure failure_;
  std::string symptom_;
  std::string diagnosis_;  // The watchdog's latest view of who is silent or behind.
  std::vector<Notes> notes_;
};

}  // namespace shardmesh
