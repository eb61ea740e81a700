#include "shardmesh/runtime/host_blocks.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "shardmesh/core/per_process.h"

namespace shardmesh {
namespace {

class IdlePinned {
 public:
  std::shared_ptr<char> take(std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(blocks_, bytes, &Block::bytes);
    if (found == blocks_.end()) return nullptr;
    std::shared_ptr<char> memory = std::move(found->memory);
    blocks_.erase(found);
    bytes_ -= bytes;
    return memory;
  }

  void give(std::shared_ptr<char> memory, std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    blocks_.push_front({std::move(memory), bytes});
    bytes_ += bytes;
  }

  /// Freeing waits for the GPU, so it holds no lock.
  void trim(std::int64_t limit) {
    std::list<Block> oldest;
    const std::lock_guard lock(mutex_);
    while (bytes_ > limit) {
      bytes_ -= blocks_.back().bytes;
      oldest.splice(oldest.end(), blocks_, std::prev(blocks_.end()));
    }
  }

 private:
  struct Block {
    std::shared_ptr<char> memory;
    std::int64_t bytes;
  };

  std::mutex mutex_;
  std::list<Block> blocks_;  // The newest first.
  std::int64_t bytes_ = 0;
};

}  // namespace

std::shared_ptr<char> borrow_pinned(int ordinal, std::int64_t bytes) {
  constexpr std::int64_t kMostIdleBytes = std::int64_t{256} << 20;
  IdlePinned* const idle = &per_process<IdlePinned>();
  std::shared_ptr<char> memory = idle->take(bytes);
  if (!memory) memory = allocate_pinned(ordinal, bytes);
  char* const data = memory.get();
  return {data, [idle, bytes, memory = std::move(memory)](char*) mutable {
            idle->give(std::move(memory), bytes);
            idle->trim(kMostIdleBytes);
          }};
}

void free_idle_pinned() { per_process<IdlePinned>().trim(0); }

}  // namespace shardmesh
