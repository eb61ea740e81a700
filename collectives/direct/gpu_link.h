#pragma once

#include <condition_variable>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "shardmesh/collectives/direct/mappings.h"
#include "shardmesh/collectives/direct/neighbours.h"
#include "shardmesh/core/wait.h"

namespace shardmesh::direct {

/// The link between processes whose GPU memory is one pool.
///
/// In each call, every *owner* of memory sends a *post* to the *launcher*, which says where its
/// components are, and queues a signal and a wait on its own stream. The launcher maps the memory,
/// and queues a wait for the signals, the kernel, and signals back. So only the launcher's host
/// waits, for the others to make the call, and no host waits for the GPU.
///
/// A thread, the *keeper*, lets go of mappings whose owner has freed the memory or ended.
class GpuLink : public std::enable_shared_from_this<GpuLink> {
 public:
  /// A peer, and the slot of the pair's board that one call uses.
  struct Seat {
    std::int32_t process;
    std::size_t slot;
  };
  using Words = std::vector<std::int64_t>;

  /// Takes the neighbours' sockets and boards. It touches the GPU only in the first call.
  GpuLink(std::shared_ptr<Monitor> monitor, Neighbours& neighbours, int gpu);

  /// What a peer's failure has done to this process's queued work; empty if nothing.
  std::string error() const;
  /// After this process has failed: keeps kernels off everyone's memory, and ends its streams'
  /// waits.
  void abort();
  /// Whether a graph may have work in flight that no queue knows of.
  bool was_captured() const { return captured_; }
  /// Lets go of the peers' memory, and has them let go of this process's. Unless this process has
  /// failed, its work must have ended. A peer's later replays then fail rather than wait.
  void leave();
  /// How many of the peers' allocations are mapped here.
  std::int64_t num_mappings() const { return num_mappings_; }

  /// Begins a call. Hold the result throughout it, for all the methods below.
  [[nodiscard]] std::unique_lock<std::mutex> enter(const QueuePtr& queue);

  // For an owner.

  Exports& exports() { return *exports_; }
  /// A slot that no ordinary call uses.
  std::size_t slot_for_graph();
  /// Has the launcher map those that it has not.
  void share(std::int32_t launcher, std::span<const ExportPtr> exports);
  void post(Seat launcher, const Operation& operation, const Words& words);
  /// Queues the signal that this process's memory is ready, the wait for the launcher, or both.
  void queue_as_owner(Seat launcher, bool signal, bool wait, const QueuePtr& queue);
  /// Queues the signal that its window is filled, and the wait for the launcher's pass.
  void queue_window(Seat launcher, const QueuePtr& queue);

  // For a launcher.

  /// Waits for an owner's post. Its addresses can then be translated.
  Seat await_post(std::int32_t owner, const Operation& operation, Words& words);
  char* translate(std::int32_t owner, std::uintptr_t address);
  /// Queues the wait for the owners' memory, and the gate that sets the guard if one has failed.
  void queue_opening(std::span<const Seat> owners, const QueuePtr& queue);
  /// Queues the gate again, after a wait for the windows of `filling`, for a later launch.
  void queue_gate(std::span<const Seat> owners, std::span<const Seat> filling,
                  const QueuePtr& queue);
  /// Queues the signal that the kernels are done with the owners' windows, or with all their
  /// memory.
  void queue_closing(std::span<const Seat> owners, bool windows, const QueuePtr& queue);
  const std::uint32_t* guard() const { return sharing_->guard(); }

  // For both.

  void send(std::int32_t peer, const Words& words);
  void receive(std::int32_t peer, Words& words);

 private:
  /// A board, and its twin in the GPU's addresses once it has been used.
  struct Exposed {
    std::shared_ptr<Board> host;
    std::shared_ptr<char> gpu;
    std::atomic<bool> used{false};
  };
  struct Peer {
    std::string name;
    Socket socket;
    Exposed lent;
    Exposed borrowed;

    std::uint64_t posts_sent = 0;
    std::deque<Notice> unsent_drops;

    std::uint64_t posts_served = 0;
    std::uint64_t notices_read = 0;
    std::optional<std::pair<Notice, Descriptor>> next_notice;
    Imports imports;
  };

  /// The GPU's address of a field of the board.
  template <class Field>
  std::uint32_t* on_gpu(Exposed& board, Field& field);
  FlagOp flag_op(FlagOp::Kind kind, Exposed& board, Board::Flag& flag, std::uint32_t value);

  static Socket::Result send_notice(Peer& to, const Notice& notice, int descriptor);
  static Socket::Result send_drops(Peer& to);
  /// Follows the owner's notices that are due. Only a call may open, or wait for the GPU.
  void follow_notices(Peer& owner, bool in_call);
  void close_dropped(Peer& owner);
  void sweep();
  void keep();

  std::shared_ptr<Monitor> monitor_;
  Neighbours& neighbours_;  // Only for calls, which all end before it does.
  int gpu_;
  std::map<std::int32_t, Peer> peers_;
  std::atomic<std::int64_t> num_mappings_{0};

  std::mutex mutex_;
  std::unique_ptr<GpuSharing> sharing_;
  std::optional<Exports> exports_;
  QueuePtr last_queue_;     // Whose work follows that of all earlier calls.
  QueuePtr earlier_queue_;  // The same, before the current call.
  bool capturing_ = false;
  std::atomic<bool> captured_{false};
  std::size_t graphs_ = 0;
  Clock::time_point swept_at_ = Clock::now();

  std::promise<void> leaving_;
  std::future<void> keeper_;
};

}  // namespace shardmesh::direct
