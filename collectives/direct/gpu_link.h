#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "shardmesh/collectives/direct/gpu_memory.h"
#include "shardmesh/collectives/direct/neighbours.h"

namespace shardmesh::direct {

/// A communicator's link between members whose GPU memory is one pool.
///
/// In each call, every *owner* of memory sends a *post* to the *launcher*, which says where its
/// components are, and queues a signal and a wait on its own stream. The launcher maps the memory,
/// and queues a wait for the signals, the kernel, and signals back. So only the launcher's host
/// waits, for the others to make the call, and no host waits for the GPU.
class GpuLink {
 public:
  /// A peer, and the slot of the pair's board that one call uses.
  struct Seat {
    std::int32_t process;
    std::size_t slot;
  };
  using Words = std::vector<std::int64_t>;

  GpuLink(Neighbours& neighbours, GpuMemory& memory) : neighbours_(neighbours), memory_(memory) {}

  // Any thread may call these three.

  /// What a peer's failure has done to this process's queued work; empty if nothing.
  std::string error() const;
  /// After a failure: keeps kernels off everyone's memory, and ends this process's streams' waits.
  void abort();
  /// Unless the communicator has failed, its work must have ended. A peer's later replays then fail
  /// rather than wait.
  void leave();

  /// Begins a call in which this process posts to, or launches for, `peers`. Hold the result
  /// throughout it, for all the methods below and those of `memory()`.
  [[nodiscard]] std::unique_lock<std::mutex> enter(std::span<const std::int32_t> peers,
                                                   const QueuePtr& queue);
  GpuMemory& memory() const { return memory_; }

  // For an owner.

  void post(Seat launcher, std::uint64_t fingerprint, const Words& words);
  /// Queues the signal that this process's memory is ready, the wait for the launcher, or both.
  void queue_as_owner(Seat launcher, bool signal, bool wait, const QueuePtr& queue);
  /// Queues the signal that its window is filled, and the wait for the launcher's pass.
  void queue_window(Seat launcher, const QueuePtr& queue);

  // For a launcher.

  /// Waits for an owner's post. Its addresses can then be translated.
  Seat await_post(std::int32_t owner, std::uint64_t fingerprint, Words& words);
  /// Queues the wait for the owners' memory, and the gate that sets the guard if one has failed.
  void queue_opening(std::span<const Seat> owners, const QueuePtr& queue);
  /// Queues the gate again, after a wait for the windows of `filling`, for a later launch.
  void queue_gate(std::span<const Seat> owners, std::span<const Seat> filling,
                  const QueuePtr& queue);
  /// Queues the signal that the kernels are done with the owners' windows, or with all their
  /// memory.
  void queue_closing(std::span<const Seat> owners, bool windows, const QueuePtr& queue);
  const std::uint32_t* guard() const { return guard_; }

  // For both.

  void send(std::int32_t peer, const Words& words);
  void receive(std::int32_t peer, Words& words);

 private:
  /// A board, and its twin in the GPU's addresses once it has been used.
  struct Exposed {
    std::shared_ptr<Board> host;
    std::atomic<char*> gpu{nullptr};
  };
  struct Peer {
    std::string name;
    Exposed lent;
    Exposed borrowed;
  };

  /// The GPU's address of a field of the board.
  template <class Field>
  std::uint32_t* on_gpu(Exposed& board, Field& field);
  FlagOp flag_op(FlagOp::Kind kind, Exposed& board, Board::Flag& flag, std::uint32_t value);

  Neighbours& neighbours_;
  GpuMemory& memory_;
  std::uint32_t* guard_ = nullptr;
  mutable std::mutex mutex_;  // For adding peers, and for reading them outside a call.
  std::map<std::int32_t, Peer> peers_;
  bool captured_ = false;
};

}  // namespace shardmesh::direct
