#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace shardmesh::direct {

/// The flags in shared host memory through which the stream of a process that owns GPU memory and
/// the stream of one that launches kernels on it wait for each other. Each wait is followed by a
/// write that clears its flag, so a captured graph can be replayed.
struct Board {
  /// As `FlagOp` describes.
  struct Flag {
    std::atomic<std::uint32_t> value;
    std::atomic<std::uint32_t> released;
  };
  /// The values of `done`.
  static constexpr std::uint32_t kStarted = 1;
  static constexpr std::uint32_t kFinished = 2;

  struct Slot {
    Flag ready;  ///< The owner's memory may be used.
    Flag done;
    Flag window_ready;  ///< The same two for each pass through the owner's window.
    Flag window_done;
  };

  /// The values of `broken`. After either, the launcher's kernels do nothing.
  static constexpr std::uint32_t kSpoilt = 1;  ///< The results of queued work are not valid.
  static constexpr std::uint32_t kClosed = 2;  ///< One of the two has left, with all work done.

  /// These end all waits of the launcher's streams, and of the owner's.
  void release_launcher() {
    for (Slot& slot : slots) slot.ready.released = slot.window_ready.released = 1;
  }
  void release_owner() {
    for (Slot& slot : slots) slot.done.released = slot.window_done.released = 1;
  }

  alignas(64) std::atomic<std::uint32_t> broken;
  std::atomic<bool> owner_left;
  /// Ordinary calls use the first. Each captured Transfer has another.
  alignas(64) std::array<Slot, 2046> slots;
};

static_assert(sizeof(Board) == 1 << 16, "It is whole pages on every machine.");

}  // namespace shardmesh::direct
