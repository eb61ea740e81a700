#pragma once

#include <cstdint>

#include "shardmesh/runtime/memory.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// The stream that a block is for. Host memory has the default.
struct AllocationStream {
  Stream stream;         ///< Valid in `allocate`; the caller may have destroyed it since.
  std::uint64_t id = 0;  ///< Unlike the handle, never reused.
};

/// Where results and staging memory come from. A framework derives from it to share its own pool.
/// It owns its blocks, each of which keeps it alive while lent. It is called from any thread.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Returns at least `bytes` (more than 0), aligned to 16 or more, that work queued on `stream`
  /// from now on may use. Throws OutOfMemory.
  virtual void* allocate(Memory memory, std::int64_t bytes, AllocationStream stream) = 0;
  /// Takes the arguments of the matching `allocate`. Work already queued on that stream may still
  /// use the block; work on any other stream has finished.
  virtual void deallocate(void* block, Memory memory, std::int64_t bytes,
                          AllocationStream stream) noexcept = 0;
};

}  // namespace shardmesh
#pragma GCC visibility pop
