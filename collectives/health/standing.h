#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/collectives/health/call_log.h"
#include "shardmesh/collectives/health/failure.h"

namespace shardmesh {

class Monitor;

/// One communicator's health, as one member sees it. All its links wait through this, which gives
/// them a deadline and ends their waits when it fails. A failure is for good, reaches every member,
/// and leaves other communicators alone. Its Monitor owns it. Threads may share it.
class Standing {
 public:
  /// For links whose work outlasts a call. The watchdog calls them, and they must not block.
  struct Hooks {
    /// Why work may have ended without effect, and why it may never end. Empty while all is well.
    std::function<std::string()> called_off;
    std::function<std::string()> stuck;
    std::function<void()> abort;  ///< Called once, after a failure.
  };
  /// What a wait depends on.
  enum class Needs : std::uint8_t {
    kLink,
    kPolling,  ///< A link whose data moves only while `done` is being called.
    kStore,
    kWatchdog,  ///< Which then looks more often.
  };

  Standing(Monitor& monitor, std::string channel, std::vector<std::int32_t> members);
  static std::uint64_t id_for(std::string_view channel, const std::vector<std::int32_t>& members);

  Monitor& monitor() const { return monitor_; }
  /// The same in every member.
  std::uint64_t id() const { return id_; }
  const std::string& channel() const { return channel_; }
  const std::vector<std::int32_t>& members() const { return members_; }
  bool includes(std::int32_t process) const;
  std::int32_t self() const;
  std::string name(std::int32_t process) const;

  bool failed() const { return failed_; }
  /// Throws the failure, if there is one.
  void check();
  /// Waits for `done`, and fails at the deadline.
  void wait(std::string_view what, const std::function<bool()>& done, Needs needs = Needs::kLink);

  /// Makes that check, and logs a call. Unless `confirm` is to follow, the watchdog compares it
  /// with the peers' at once. Returns the fingerprint of all calls so far.
  std::uint64_t log_call(const OperationPtr& operation, bool links_confirm);
  /// Notes that every member has given the same fingerprint.
  void confirm();
  /// Waits until the peers have been seen to make the same calls so far.
  void await_agreement();

  /// Fails it on all members, unless it has failed already.
  void fail(Failure failure);
  /// For a caller that throws the failure's cause itself.
  void mark_reported();
  /// For a link's error, which a peer's death often causes: waits for the watchdog to find the rank
  /// at fault, and throws.
  [[noreturn]] void blame(const std::string& symptom);
  /// For a link that has found `peer` in another call than the latest one here.
  [[noreturn]] void disagree(std::int32_t peer);

  void set_hooks(Hooks hooks);

 private:
  friend class Inquiry;
  friend class Monitor;
  friend class Watchdog;

  /// These two return if it fails.
  void wait_or_fail(std::string_view what, const std::function<bool()>& done, Needs needs);
  void await_agreement_or_failure();
  void give_up(std::string_view what, double waited, Needs needs);
  [[noreturn]] void await_verdict(Failure symptom);

  Monitor& monitor_;
  std::string channel_;
  std::vector<std::int32_t> members_;
  std::uint64_t id_;
  std::atomic<bool> failed_{false};

  // The monitor's mutex guards the rest.
  CallLog log_;
  OperationPtr latest_;
  std::uint64_t to_compare_ = 0;  // The number of the last call that no link confirms.
  int waiters_ = 0;               // On the watchdog.
  Hooks hooks_;
  Failure failure_;
  /// What the program has yet to hear of the failure.
  enum class Untold : std::uint8_t { kNothing, kFailure, kBadResults };
  Untold untold_ = Untold::kNothing;
  bool has_graph_ = false;
  bool graph_writes_ = false;
  std::optional<Failure> symptom_;
  std::string diagnosis_;  // The watchdog's latest view of who is silent or behind.
};

}  // namespace shardmesh
