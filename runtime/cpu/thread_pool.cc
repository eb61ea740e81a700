#include "shardmesh/runtime/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "shardmesh/core/per_process.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

thread_local int most_threads = INT_MAX;
thread_local bool in_background = false;

/// Its threads sleep between jobs and end with the process.
class ThreadPool {
 public:
  explicit ThreadPool(int size = num_cpu_threads()) : size_(size) {}

  /// Returns false, having done nothing, if another caller has the pool.
  bool try_run(std::size_t count, const std::function<void(std::size_t)>& work) {
    if (taken_.exchange(true)) return false;
    start_threads();
    std::unique_lock lock(mutex_);
    work_ = &work;
    count_ = count;
    next_ = 0;
    most_active_ = most_threads;
    wake_.notify_all();
    help(lock);
    finished_.wait(lock, [&] { return active_ == 0; });
    taken_ = false;
    return true;
  }

 private:
  void start_threads() {
    try {
      for (; threads_ < size_; ++threads_) {
        std::thread([this] {
          for (std::unique_lock lock(mutex_);; help(lock)) {
            wake_.wait(lock, [&] { return next_ < count_ && active_ < most_active_; });
          }
        }).detach();
      }
    } catch (const std::system_error&) {
      threads_ = size_;  // Make do with those that started.
    }
  }

  void help(std::unique_lock<std::mutex>& lock) {
    ++active_;
    lock.unlock();
    for (std::size_t index = next_++; index < count_; index = next_++) (*work_)(index);
    lock.lock();
    if (--active_ == 0) finished_.notify_one();
  }

  int size_;
  std::atomic<bool> taken_{false};  // Not a mutex, since the holder's own work may ask again.
  int threads_ = 1;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable finished_;
  const std::function<void(std::size_t)>* work_ = nullptr;
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_{0};
  int active_ = 0;
  int most_active_ = 0;
};

struct BackgroundPool : ThreadPool {
  BackgroundPool() : ThreadPool(std::min(num_cpu_threads(), 4)) {}
};

ThreadPool& pool() {
  return in_background ? per_process<BackgroundPool>() : per_process<ThreadPool>();
}

}  // namespace

int num_cpu_threads() {
  static const int count = [] {
    constexpr int kEnoughForMemory = 16;
    cpu_set_t cores;
    const int usable = sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
    return std::clamp(
        environment_count("SHARDMESH_NUM_THREADS").value_or(std::min(usable, kEnoughForMemory)), 1,
        CPU_SETSIZE);
  }();
  return count;
}

CpuShare::CpuShare(std::size_t processes) : before_(most_threads) {
  static const std::size_t cores = std::thread::hardware_concurrency();
  most_threads = static_cast<int>(std::max<std::size_t>(cores / processes, 1));
}

CpuShare::~CpuShare() { most_threads = before_; }

void work_in_background() { in_background = true; }

void parallel_for(std::size_t count, const std::function<void(std::size_t)>& work) {
  if (count > 1 && std::min(num_cpu_threads(), most_threads) > 1 && pool().try_run(count, work))
    return;
  for (std::size_t index = 0; index < count; ++index) work(index);
}

}  // namespace shardmesh
