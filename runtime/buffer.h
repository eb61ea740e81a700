#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "shardmesh/runtime/backend.h"
#include "shardmesh/runtime/tether.h"

namespace shardmesh {

enum class Access : std::uint8_t { kRead, kWrite };

/// Memory, and the streams that have used it. It orders each use after the earlier ones that it
/// conflicts with, and gives the memory back only when queued work is done with it. Threads may
/// share it.
class Buffer {
 public:
  /// Allocates for use on `queue`. Throws OutOfMemory.
  Buffer(Memory memory, std::int64_t bytes, std::shared_ptr<Allocator> allocator, QueuePtr queue);
  /// Borrows what `owner` keeps alive, whose content is ready in the order of `queue`.
  Buffer(Memory memory, std::shared_ptr<const void> owner, QueuePtr queue);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  Memory memory() const { return memory_; }
  /// Null if borrowed or empty.
  void* data() const { return block_.data; }

  static constexpr std::string_view kBorrowAgain =
      "convert the array again, and make any Transfer anew, while it holds its values";
  /// Only before the buffer is shared.
  void set_tether(Tether tether) { tether_ = std::move(tether); }
  const Tether& tether() const { return tether_; }
  /// Throws InvalidArgument if the owner has freed or moved the memory. `use` and `lend` call it.
  void check_tether() const;

  /// Call before queueing work on the memory, and call `queue->mark()` after.
  void use(const QueuePtr& queue, Access access);
  /// Hands the memory to a stream whose later work the library will not see.
  void lend(const QueuePtr& queue);

  /// Never gives host memory back, because a failed link may still touch it. A GPU's is safe
  /// once its streams have ended.
  void abandon();

  /// Goes up whenever the streams of any buffer change, so that equal counts mean that repeating
  /// the last `use` calls would do nothing.
  static std::uint64_t changes();

  /// Gives back the memory of destroyed buffers whose work has ended; with `wait`, of all of them,
  /// unless a graph's capture is in the way. Runs owners' deleters, so hold no lock.
  static void collect(bool wait = false);

 private:
  struct Block {
    void* data = nullptr;
    std::int64_t bytes = 0;
    AllocationStream stream;
    std::shared_ptr<Allocator> allocator;
    std::shared_ptr<const void> owner;

    void release(Memory memory) noexcept;
  };
  struct Grave;
  struct Graveyard;

  Memory memory_;
  Block block_;
  Tether tether_;
  std::mutex mutex_;
  QueuePtr writer_;
  std::vector<QueuePtr> readers_;  // Since the last write, on other streams than the writer's.
  QueuePtr borrower_;              // The default stream, once the memory is lent to it.
  bool lent_ = false;              // To any other stream, or to a graph.
  bool abandoned_ = false;
};

}  // namespace shardmesh
