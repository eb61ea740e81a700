#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/collectives/direct/gpu_link.h"
#include "shardmesh/collectives/links.h"
#include "shardmesh/collectives/mpi/mpi_job.h"

namespace shardmesh {

/// Some of a session's processes, this one among them, that make the same calls in the same order
/// in one channel. It has its own links and its own failure state, so it runs and fails apart from
/// all others. Its session owns it. Threads may share it, but their calls must not overlap.
class Communicator {
 public:
  class Turn;
  class Call;
  /// Makes one reply from every member's message.
  using Answer = std::function<std::string(const std::vector<std::string>&)>;

  Communicator(Links& links, Standing& standing);

  const std::vector<std::int32_t>& members() const { return standing_.members(); }
  /// Throws if it has failed.
  void check() const { standing_.check(); }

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

  /// Counts as a call that this process could not make. If the peers all decline it too, nothing is
  /// harmed; if they make it, they get an error that gives the `reason`.
  void decline(const Operation& operation, std::string_view reason);

  // Each of these is one call, for data whose size only its sender knows.

  /// Each member sends `message` to the first, which makes the answer; all return that.
  std::string consult(const OperationPtr& operation, const std::string& message,
                      const Answer& answer);
  /// Sends each other member its letter, and returns theirs; both are by member. They are a
  /// tensor's bytes, which NCCL carries `for_gpus` if the only other way is the store.
  std::vector<std::string> all_to_all(const OperationPtr& operation,
                                      const std::vector<std::string>& letters, bool for_gpus);

 private:
  friend class Links;

  void fail_in(const Operation& operation, const std::exception& error) const;
  /// Runs `talk` in a call that has a link to every member.
  void converse(const OperationPtr& operation, bool for_gpus,
                const std::function<void(Call&)>& talk);
  /// Makes it at its first use. Gloo's is null until it has connected.
  HostLink* host_link(LinkKind kind);
  void abort_gpu_work();

  // For Links.

  void check_not_in_call() const { turn_.check_not_held(); }
  void shrink_rings();
  /// Fails another thread's call, if there is one, and waits for its end.
  void end_call(const Failure& why);
  /// These two are the steps of leaving, before and after the standing has failed.
  void say_goodbye();
  void close();

  Links& links_;
  Standing& standing_;
  std::map<LinkKind, std::vector<std::int32_t>> peers_;  // By their host link.
  std::size_t num_neighbours_ = 0;

  LongMutex turn_;  // It guards the links.
  std::atomic<bool> in_call_{false};
  std::optional<direct::Neighbours> neighbours_;
  std::optional<direct::GpuLink> gpu_link_;
  std::unique_ptr<mpi::Link> mpi_;
  std::unique_ptr<HostLink> store_;
  std::unique_ptr<HostLink> gloo_;
  bool gloo_was_tried_ = false;
};

/// A thread's claim on a communicator, for the whole of one call.
class Communicator::Turn {
 public:
  /// If another thread has one, the communicator fails: the peers' threads may have come in the
  /// other order, and would exchange the wrong tensors.
  Turn(Communicator& communicator, const OperationPtr& operation);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

  Communicator& communicator() const { return communicator_; }
  const OperationPtr& operation() const { return operation_; }

 private:
  Communicator& communicator_;
  const OperationPtr& operation_;
};

/// The part of a call that uses links. Anything that fails in it must go through `or_fail`.
class Communicator::Call {
 public:
  /// The links that data may take, on which all members agree.
  struct Uses {
    bool near = false;  ///< Shared host memory.
    bool far = false;   ///< The other host links.
    bool gpus = false;  ///< Whether any member's GPU works with another's.
    bool nccl = false;  ///< Whether some do so through NCCL.
  };
  /// This process's part in that.
  struct GpuWork {
    QueuePtr queue;       ///< Where it ends; null if there is none.
    bool writes = false;  ///< To this process's tensors.
  };

  Call(const Turn& turn, Uses uses, GpuWork gpu_work);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  Links& links() const { return links_; }
  /// What a link compares with a peer's, to know that it is in the same call.
  std::uint64_t fingerprint() const { return fingerprint_; }
  /// Of the members.
  std::size_t num_neighbours() const { return communicator_.num_neighbours_; }
  bool has_far_peers() const { return num_neighbours() + 1 < communicator_.members().size(); }

  /// Returns when the peers on the host links in use are known to be in the same call, and it is
  /// this call's turn on the GPU.
  void begin();
  /// Call once all the work is done or queued.
  void end();
  /// For a call that has failed: returns when no link can queue more work on its memory.
  void call_off();
  void await_agreement() { communicator_.standing_.await_agreement(); }

  direct::Neighbours& neighbours() const { return *communicator_.neighbours_; }
  direct::GpuLink& gpu_link() const { return *communicator_.gpu_link_; }
  mpi::Link& mpi() const { return *communicator_.mpi_; }
  /// The link that carries this call's messages between host memory.
  LinkKind host_link(std::int32_t peer) const;
  /// Over each peer's host link.
  void exchange(std::span<const Wire> sends, std::span<const Wire> receives);
  /// NCCL among `group`, all of which call this.
  nccl::JobLink& open_nccl(const std::vector<std::int32_t>& group);

 private:
  friend class Communicator;
  struct Letter {
    std::int32_t peer;
    std::string_view text;
  };

  void greet();
  void connect_gloo();
  void agree_on_gpu_turn();
  std::vector<std::string> swap(std::span<const Letter> letters,
                                std::span<const std::int32_t> senders);
  std::string consult(std::span<const std::int32_t> group, const std::string& message,
                      const Answer& answer);

  Communicator& communicator_;
  Links& links_;
  Uses uses_;
  GpuWork gpu_work_;
  bool is_captured_;
  bool greets_all_;
  std::uint64_t fingerprint_;
  std::unique_lock<LongMutex> gpu_turn_;
  std::optional<std::uint32_t> ticket_;
  bool letters_by_nccl_ = false;
};

}  // namespace shardmesh
