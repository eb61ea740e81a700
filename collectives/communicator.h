#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/collectives/links.h"

namespace shardmesh {

/// Some of a session's processes, this one among them, that make the same calls in the same order.
/// It has its own failure state: a lost process fails only the communicators that it is in. Two
/// that share no link run at once; others take turns. Its session owns it. Threads may share it.
class Communicator {
 public:
  class Call;
  /// Makes one reply from every member's message.
  using Answer = std::function<std::string(const std::vector<std::string>&)>;

  Communicator(Links& links, const std::vector<std::int32_t>& members);

  const std::vector<std::int32_t>& members() const { return standing_.members; }
  /// Throws if it has failed, or if this is a forked child.
  void check() const;
  /// Throws the error for a forked child.
  [[noreturn]] static void refuse_child(const Links& links);

  /// Runs a step whose failure here would leave the peers waiting, and so must fail them too.
  template <class Step>
  void or_fail(const Operation& operation, Step step) const {
    try {
      step();
    } catch (const std::exception& error) {
      fail_in(operation, error);
      throw;
    }
  }

  // Each of these is one call, for data whose size only its sender knows.

  /// Each member sends `message` to the first, which makes the answer; all return that.
  std::string consult(const OperationPtr& operation, const std::string& message,
                      const Answer& answer);
  /// Sends each other member its letter, and returns theirs; both are by member. They are a
  /// tensor's bytes, which NCCL carries `for_gpus` if the only other way is the store.
  std::vector<std::string> all_to_all(const OperationPtr& operation,
                                      const std::vector<std::string>& letters, bool for_gpus);

 private:
  void fail_in(const Operation& operation, const std::exception& error) const;
  /// Runs `talk` in a call that has a link to every member.
  void converse(const OperationPtr& operation, bool for_gpus,
                const std::function<void(Call&)>& talk);

  Links& links_;
  Standing& standing_;
  std::map<LinkKind, std::vector<std::int32_t>> peers_;  // By their host link.
  std::size_t num_neighbours_ = 0;
  std::vector<LongMutex*> turns_;  // For those links, in locking order.
};

/// One call on a communicator, from its announcement to its end. It holds the turn of every link
/// that it may use. Anything that fails in it must go through `or_fail` before it ends.
class Communicator::Call {
 public:
  /// The links that data may take, on which all members agree.
  struct Uses {
    bool near = false;  ///< Shared host memory.
    bool far = false;   ///< The other host links.
    bool gpu = false;
    /// Then it is not compared with the peers' calls, since a graph replays with no call at all.
    bool captured = false;
  };

  Call(Communicator& communicator, const OperationPtr& operation, Uses uses);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  Links& links() const { return links_; }
  const Operation& operation() const { return operation_; }
  /// Of the members.
  std::size_t num_neighbours() const { return communicator_.num_neighbours_; }
  bool has_far_peers() const { return num_neighbours() + 1 < communicator_.members().size(); }

  /// Returns when the peers on the host links in use are known to be in the same call.
  void greet();
  /// The link that carries this call's messages between host memory.
  LinkKind host_link(std::int32_t peer) const;
  /// Over each peer's host link.
  void exchange(std::span<const Wire> sends, std::span<const Wire> receives);
  /// NCCL among `group`, all of which call this. `queue` is the one that the call's work ends on.
  nccl::JobLink& open_nccl(const std::vector<std::int32_t>& group, const QueuePtr& queue);

 private:
  friend class Communicator;
  struct Letter {
    std::int32_t peer;
    std::string_view text;
  };

  std::vector<std::string> swap(std::span<const Letter> letters,
                                std::span<const std::int32_t> senders);
  std::string consult(std::span<const std::int32_t> group, const std::string& message,
                      const Answer& answer);

  Communicator& communicator_;
  Links& links_;
  const Operation& operation_;
  Uses uses_;
  std::vector<std::unique_lock<LongMutex>> turns_;
  HostLink* gloo_ = nullptr;  // Once it has been greeted.
  QueuePtr letters_by_nccl_;  // Null if they go by the host links.
};

}  // namespace shardmesh
