#pragma once

#include <cstdint>
#include <list>
#include <map>

#include "shardmesh/core/fork.h"
#include "shardmesh/runtime/allocator.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// Summed over all memories. Bytes in use are as requested, before rounding.
struct AllocatorStats {
  std::int64_t allocations = 0;
  std::int64_t system_allocations = 0;  ///< Those that the cache could not serve.
  std::int64_t bytes_in_use = 0;
  std::int64_t peak_bytes_in_use = 0;
  std::int64_t bytes_cached = 0;
};

/// Owns freed blocks, for the stream that they were allocated on, in size classes an eighth of a
/// power of two apart. Before it asks the system for more, it gives back the blocks unused for
/// longest, down to the most that was ever in use at once (or 64 MiB). Threads may share it.
class CachingAllocator final : public Allocator {
 public:
  CachingAllocator() = default;
  CachingAllocator(const CachingAllocator&) = delete;
  CachingAllocator& operator=(const CachingAllocator&) = delete;
  ~CachingAllocator() override;

  void* allocate(Memory memory, std::int64_t bytes, AllocationStream stream) override;
  void deallocate(void* block, Memory memory, std::int64_t bytes,
                  AllocationStream stream) noexcept override;

  /// Returns every cached block to the system, and forgets the most that was in use.
  void empty_cache();
  AllocatorStats stats() const;
  void reset_peak();

 private:
  struct Key {
    Memory memory;
    std::uint64_t stream;
    std::int64_t size;
    auto operator<=>(const Key&) const = default;
  };
  struct Block {
    Key key;
    void* pointer;
  };

  void count_use(std::int64_t bytes);
  void trim(std::int64_t limit);

  mutable ShortMutex mutex_;
  std::list<Block> by_age_;
  std::multimap<Key, std::list<Block>::iterator> by_key_;
  AllocatorStats stats_;
  std::int64_t most_in_use_ = 0;
};

}  // namespace shardmesh
#pragma GCC visibility pop
