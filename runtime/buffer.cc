#include "shardmesh/runtime/buffer.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <utility>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/per_process.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

std::atomic<std::uint64_t> change_count{0};

}  // namespace

/// The memory of a destroyed buffer that queued work may still use.
struct Buffer::Grave {
  Memory memory;
  Block block;
  std::vector<QueuePtr> queues;
  bool lent;
  // Made by the next `collect`: a destructor may run while a CUDA graph is being captured.
  std::vector<std::unique_ptr<Marker>> markers;

  enum class State : std::uint8_t { kBusy, kReady, kUnknown };

  State poll() noexcept {
    try {
      if (lent) markers.push_back(backend(memory).all_work());
      lent = false;
      for (; !queues.empty(); queues.pop_back()) {
        if (!queues.back()->idle()) markers.push_back(queues.back()->marker());
      }
      while (!markers.empty() && markers.back()->reached()) markers.pop_back();
      return markers.empty() ? State::kReady : State::kBusy;
    } catch (const CaptureConflict&) {
      return State::kUnknown;
    } catch (const Error&) {
      return State::kReady;  // A GPU that has failed runs nothing more.
    }
  }
};

struct Buffer::Graveyard {
  std::mutex mutex;
  std::list<Grave> graves;
  std::vector<Block> abandoned;
  std::atomic<bool> occupied{false};
  std::atomic<bool> worth_waiting{false};  // A capture may last until the waiter itself ends it.

  /// Takes out the graves that are ready. Old ones are ready first, so it stops after a few misses.
  std::list<Grave> take_ready() {
    constexpr int kMostMisses = 4;
    std::list<Grave> ready;
    const std::lock_guard lock(mutex);
    int misses = 0;
    bool unknown = false;
    for (auto grave = graves.begin(); grave != graves.end();) {
      const auto current = grave++;
      const bool fresh = current->markers.empty();
      if (!fresh && misses >= kMostMisses) continue;
      const Grave::State state = current->poll();
      unknown |= state == Grave::State::kUnknown;
      if (state == Grave::State::kReady) {
        ready.splice(ready.end(), graves, current);
      } else {
        ++misses;
      }
    }
    occupied = !graves.empty();
    worth_waiting = occupied && !unknown;
    return ready;
  }
};

void Buffer::Block::release(Memory memory) noexcept {
  if (data != nullptr) allocator->deallocate(data, memory, bytes, stream);
  owner.reset();
}

Buffer::Buffer(Memory memory, std::int64_t bytes, std::shared_ptr<Allocator> allocator,
               QueuePtr queue)
    : memory_(memory),
      block_{nullptr, bytes, queue ? queue->stream() : AllocationStream{}, std::move(allocator)},
      writer_(std::move(queue)) {
  if (bytes == 0) return;
  try {
    block_.data = block_.allocator->allocate(memory, bytes, block_.stream);
  } catch (const OutOfMemory&) {
    if (!per_process<Graveyard>().occupied) throw;
    collect(/*wait=*/true);
    block_.data = block_.allocator->allocate(memory, bytes, block_.stream);
  }
}

Buffer::Buffer(Memory memory, std::shared_ptr<const void> owner, QueuePtr queue)
    : memory_(memory), block_{.owner = std::move(owner)}, writer_(std::move(queue)) {}

Buffer::~Buffer() {
  if (block_.data == nullptr && !block_.owner) return;
  if (abandoned_) {
    const std::lock_guard lock(per_process<Graveyard>().mutex);
    per_process<Graveyard>().abandoned.push_back(std::move(block_));
    return;
  }
  if (borrower_ && borrower_ != writer_) readers_.push_back(std::move(borrower_));
  // An allocator orders reuse after the work on the block's own stream.
  const auto settled = [&](const QueuePtr& queue) {
    return !queue || (block_.allocator && queue->stream().id == block_.stream.id) || queue->idle();
  };
  if (!lent_ && settled(writer_) && std::all_of(readers_.begin(), readers_.end(), settled)) {
    block_.release(memory_);
    return;
  }
  if (writer_) readers_.push_back(std::move(writer_));
  Graveyard& yard = per_process<Graveyard>();
  const std::lock_guard lock(yard.mutex);
  yard.graves.push_back({memory_, std::move(block_), std::move(readers_), lent_, {}});
  yard.occupied = true;
}

void Buffer::check_tether() const {
  if (!tether_.holds()) {
    fail("the memory of a tensor has been freed or moved by its owner; {}", kBorrowAgain);
  }
}

void Buffer::use(const QueuePtr& queue, Access access) {
  check_tether();
  if (!queue) return;
  const std::lock_guard lock(mutex_);
  if (queue->capturing()) {
    lent_ = true;  // The graph's replays may be on any stream.
    return;
  }
  if (writer_ == queue && (access == Access::kRead || readers_.empty())) return;
  if (const auto known = std::find(readers_.begin(), readers_.end(), queue);
      access == Access::kRead && known != readers_.end()) {
    std::rotate(known, known + 1, readers_.end());
    return;
  }
  ++change_count;
  if (writer_ && writer_ != queue) queue->wait_for(*writer_);
  if (access == Access::kRead) {
    // Streams come and go, so forget those that are done. A recent one may only look so, because
    // another thread has yet to queue its work and mark it.
    constexpr std::ptrdiff_t kRecent = 256;
    const auto old = readers_.end() - std::min(kRecent, std::ssize(readers_));
    readers_.erase(std::remove_if(readers_.begin(), old, [](auto& r) { return r->idle(); }), old);
    readers_.push_back(queue);
    return;
  }
  for (const QueuePtr& reader : readers_) {
    if (reader != queue) queue->wait_for(*reader);
  }
  readers_.clear();
  writer_ = queue;
}

void Buffer::lend(const QueuePtr& queue) {
  check_tether();
  if (!queue || queue->capturing()) return;
  use(queue, Access::kWrite);
  queue->mark();
  // The default stream always exists, so its later work can be waited for like the library's own.
  const bool covered = queue->stream().stream == Stream{};
  const std::lock_guard lock(mutex_);
  if (covered) borrower_ = queue;
  lent_ = lent_ || !covered;
}

void Buffer::abandon() {
  const std::lock_guard lock(mutex_);
  abandoned_ = !memory_.is_gpu();
}

std::uint64_t Buffer::changes() { return change_count; }

void Buffer::collect(bool wait) {
  Graveyard& yard = per_process<Graveyard>();
  if (!yard.occupied) return;
  wait_until([&] {
    for (Grave& grave : yard.take_ready()) grave.block.release(grave.memory);
    return !wait || !yard.worth_waiting;
  });
}

}  // namespace shardmesh
