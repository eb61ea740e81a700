#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <vector>

#include "shardmesh/runtime/cpu/thread_pool.h"
#include "shardmesh/runtime/host_blocks.h"

/// How reading and writing are shared among threads.
namespace shardmesh::checkpoint {

/// The most that one thread reads at a time; a multiple of kChunkBytes.
inline constexpr std::int64_t kTaskBytes = std::int64_t{4} << 20;
/// The most that all threads do between two reports of progress.
inline constexpr std::int64_t kBatchBytes = std::int64_t{64} << 20;
/// The size of a staging buffer. Two take turns, and both fit in a server's cache.
inline constexpr std::int64_t kStagedBytes = kBatchBytes / 2;
/// Each window of a batch starts at a multiple of it in such a buffer.
inline constexpr std::int64_t kWindowAlignment = 256;
/// The most files that a reader or a writer has open.
inline constexpr std::size_t kOpenFiles = 64;

/// Told, on the caller's thread, of the bytes done since it was last called. It may throw.
using Advance = std::function<void(std::int64_t)>;

/// `parallel_for` for work that may throw. Throws the exception of the lowest index.
template <class Work>
void run_tasks(std::size_t count, Work work) {
  std::vector<std::exception_ptr> errors(count);
  parallel_for(count, [&](std::size_t index) {
    try {
      work(index);
    } catch (...) {
      errors[index] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace shardmesh::checkpoint
