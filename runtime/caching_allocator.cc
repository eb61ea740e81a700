#include "shardmesh/runtime/caching_allocator.h"

#include <algorithm>
#include <bit>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {
namespace {

constexpr std::int64_t kSmallestCache = std::int64_t{64} << 20;

std::int64_t size_class(std::int64_t bytes) {
  const auto step =
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(bytes)) / 8);
  return round_up(bytes, std::clamp<std::int64_t>(step, 512, std::int64_t{64} << 20));
}

}  // namespace

CachingAllocator::~CachingAllocator() { trim(0); }

void CachingAllocator::count_use(std::int64_t bytes) {
  ++stats_.allocations;
  stats_.bytes_in_use += bytes;
  stats_.peak_bytes_in_use = std::max(stats_.peak_bytes_in_use, stats_.bytes_in_use);
  most_in_use_ = std::max(most_in_use_, stats_.bytes_in_use);
}

void* CachingAllocator::allocate(Memory memory, std::int64_t bytes, AllocationStream stream) {
  const Key key{memory, stream.id, size_class(bytes)};
  std::unique_lock lock(mutex_);
  // The block freed last is the likeliest to be in the processor's cache.
  const auto after = by_key_.upper_bound(key);
  if (after != by_key_.begin() && std::prev(after)->first == key) {
    const auto found = std::prev(after);
    void* pointer = found->second->pointer;
    by_age_.erase(found->second);
    by_key_.erase(found);
    stats_.bytes_cached -= key.size;
    count_use(bytes);
    return pointer;
  }
  // Only a miss trims: freeing GPU memory waits for the device, which a warm call must not.
  const std::int64_t limit = std::max(kSmallestCache, most_in_use_);
  lock.unlock();
  trim(limit);
  Backend& system = backend(memory);
  void* pointer = system.allocate(key.size);
  if (pointer == nullptr) {
    trim(0);
    pointer = system.allocate(key.size);
  }
  lock.lock();
  if (pointer == nullptr) {
    fail<OutOfMemory>(
        "out of memory on {}: cannot allocate {}, with {} in use by tensors; drop "
        "some tensors, or lower max_scratch",
        memory.to_string(), format_bytes(bytes), format_bytes(stats_.bytes_in_use));
  }
  ++stats_.system_allocations;
  count_use(bytes);
  return pointer;
}

void CachingAllocator::deallocate(void* block, Memory memory, std::int64_t bytes,
                                  AllocationStream stream) noexcept {
  const Key key{memory, stream.id, size_class(bytes)};
  const std::lock_guard lock(mutex_);
  by_key_.emplace(key, by_age_.insert(by_age_.end(), {key, block}));
  stats_.bytes_in_use -= bytes;
  stats_.bytes_cached += key.size;
}

void CachingAllocator::trim(std::int64_t limit) {
  std::list<Block> evicted;
  {
    const std::lock_guard lock(mutex_);
    while (stats_.bytes_cached > limit) {
      // Equal keys are in order of age too, so the oldest block is the first of its key.
      by_key_.erase(by_key_.lower_bound(by_age_.front().key));
      stats_.bytes_cached -= by_age_.front().key.size;
      evicted.splice(evicted.end(), by_age_, by_age_.begin());
    }
  }
  for (const Block& block : evicted) backend(block.key.memory).free(block.pointer);
}

void CachingAllocator::empty_cache() {
  trim(0);
  const std::lock_guard lock(mutex_);
  most_in_use_ = stats_.bytes_in_use;
}

AllocatorStats CachingAllocator::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void CachingAllocator::reset_peak() {
  const std::lock_guard lock(mutex_);
  stats_.peak_bytes_in_use = stats_.bytes_in_use;
}

}  // namespace shardmesh
