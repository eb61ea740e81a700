#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#pragma GCC visibility push(default)
/// Locks that cannot hang a forked child, which has its parent's memory but only one of its
/// threads.
namespace shardmesh {

/// Higher in a forked child than in its parent.
std::uint32_t fork_count();

/// For a short section, which must not wait, call CUDA, or make, destroy or lock another of these.
/// `fork` waits for the section to end.
class ShortMutex {
 public:
  ShortMutex();
  ShortMutex(const ShortMutex&) = delete;
  ShortMutex& operator=(const ShortMutex&) = delete;
  ~ShortMutex();

  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

/// For a section that waits. In a forked child it is free.
class LongMutex {
 public:
  /// Throws InvalidArgument if this thread has the lock, as it does when a signal handler calls the
  /// library in the middle of a wait.
  void check_not_held() const;
  /// Makes that check, and can be interrupted.
  void lock();
  bool try_lock();
  void unlock() { holder_.store(0, std::memory_order_release); }

 private:
  std::atomic<std::uint64_t> holder_{0};  // Its fork count, then its thread's number; or 0.
};

}  // namespace shardmesh
#pragma GCC visibility pop
