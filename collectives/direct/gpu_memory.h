#pragma once

#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "shardmesh/collectives/direct/doorway.h"
#include "shardmesh/collectives/direct/mappings.h"
#include "shardmesh/core/wait.h"

namespace shardmesh::direct {

/// The GPU memory that this process has lent to others, and theirs that it has mapped, for all of a
/// session's communicators. Owners number their *posts* to each launcher (see GpuLink), so that the
/// launcher knows which posts a notice must wait for.
///
/// A thread, the *keeper*, lets go of mappings whose owner has freed the memory or ended.
class GpuMemory : public std::enable_shared_from_this<GpuMemory> {
 public:
  /// It touches the GPU only in the first call.
  GpuMemory(Doorway& doorway, int gpu) : doorway_(doorway), gpu_(gpu) {}

  /// Lets go of the peers' memory once the work on it has ended, and has them let go of this
  /// process's.
  void leave();
  /// How many of the peers' allocations are mapped here.
  std::int64_t num_mappings() const { return num_mappings_; }
  /// Whether a graph may have work in flight that no queue knows of.
  bool was_captured() const { return captured_; }

  // Only a call that has the GPU's turn may use the rest.

  GpuSharing& sharing();
  /// The GPU's address for whole pages of host memory, which it keeps.
  char* expose(std::shared_ptr<void> host, std::int64_t bytes);

  /// Begins a call with `peers`. Hold the result throughout it, for all the methods below.
  [[nodiscard]] std::unique_lock<std::mutex> enter(Standing& standing,
                                                   std::span<const std::int32_t> peers,
                                                   const QueuePtr& queue);

  // For an owner.

  Exports& exports() { return *exports_; }
  /// A slot of a board that no ordinary call uses.
  std::size_t slot_for_graph();
  /// Has the launcher map those that it has not.
  void share(std::int32_t launcher, std::span<const ExportPtr> exports);
  std::uint64_t number_post(std::int32_t launcher) { return ++peers_.at(launcher).posts_sent; }

  // For a launcher.

  /// Call it while waiting for an owner's post. It keeps an owner that has many notices from
  /// waiting, and stands in for the keeper, since the others may need their memory back to arrive.
  void tend(std::int32_t awaited);
  /// Maps all that a post needs. Its addresses can then be translated.
  void serve_post(std::int32_t owner, std::uint64_t number);
  char* translate(std::int32_t owner, std::uintptr_t address);

 private:
  /// From an owner to a launcher, in shared memory.
  struct Tally {
    std::atomic<std::uint64_t> notices;
    /// No post up to this one is still to be served; some may have been called off.
    std::atomic<std::uint64_t> posts_settled;
  };
  struct Peer {
    std::string name;
    Socket socket;
    std::shared_ptr<char> tallies;
    Tally* to;
    Tally* from;

    std::uint64_t posts_sent = 0;
    std::deque<Notice> unsent_drops;

    std::uint64_t posts_served = 0;
    std::uint64_t served_in = 0;  // The latest call that took a post of its.
    std::uint64_t notices_read = 0;
    std::optional<std::pair<Notice, Descriptor>> next_notice;
    Imports imports;
    std::int64_t counted = 0;                       // Of those, in `num_mappings_`.
    std::map<std::uint64_t, std::string> unmapped;  // By allocation: why.
  };
  struct Exposure {
    std::shared_ptr<void> host;
    std::shared_ptr<char> gpu;
  };

  void start();
  static Socket::Result send_notice(Peer& to, const Notice& notice, int descriptor);
  static Socket::Result send_drops(Peer& to);
  /// Follows the owner's notices that are due. Only a call may open, or wait for the GPU.
  void follow_notices(Peer& owner, bool in_call);
  void close_dropped(Peer& owner);
  /// `last` has the latest work on the owner's memory.
  void close_if_idle(Peer& owner, const QueuePtr& last);
  void recount(Peer& owner);
  void sweep();
  void keep();

  Doorway& doorway_;  // Only for calls, which all end before it does.
  int gpu_;
  std::atomic<std::int64_t> num_mappings_{0};
  std::atomic<bool> captured_{false};
  std::unique_ptr<GpuSharing> sharing_;
  QueuePtr usual_queue_;
  std::vector<Exposure> exposures_;

  std::mutex mutex_;
  std::map<std::int32_t, Peer> peers_;
  std::optional<Exports> exports_;
  std::uint64_t calls_ = 0;
  Standing* standing_ = nullptr;  // Of the current call.
  QueuePtr last_queue_;           // Whose work follows that of all earlier calls.
  QueuePtr earlier_queue_;        // The same, before the current call.
  bool capturing_ = false;
  std::size_t graphs_ = 0;
  Clock::time_point swept_at_ = Clock::now();

  std::promise<void> leaving_;
  std::future<void> keeper_;
};

}  // namespace shardmesh::direct
