#include "shardmesh/runtime/cpu/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdint>
#include <system_error>
#include <thread>
#include <utility>

#include "shardmesh/core/per_process.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

thread_local int most_threads = INT_MAX;
thread_local bool in_background = false;
thread_local bool in_series = false;

/// Its threads sleep between jobs and end with the process. They take no lock, since sixteen
/// threads that queue for one take longer to start than a small job takes.
class ThreadPool {
 public:
  explicit ThreadPool(int size = num_cpu_threads()) : size_(size) {}

  /// Returns false, having done nothing, if another caller has the pool.
  bool try_run(std::size_t count, const std::function<void(std::size_t)>& work) {
    if (taken_.exchange(true)) return false;
    start_threads();
    work_ = &work;
    count_ = count;
    most_active_ = most_threads;
    lingering_ = in_series;
    unfinished_ = static_cast<std::int64_t>(count);
    unclaimed_ = static_cast<std::int64_t>(count);
    const std::uint32_t job = ++started_;
    started_.notify_all();
    help();
    await_change(finished_, job - 1, [] { return true; });
    taken_ = false;
    return true;
  }

  void rest() { lingering_ = false; }

 private:
  /// To wake a thread takes up to 0.2 ms, so it first looks for a while, if `is_near`.
  template <class IsNear>
  static void await_change(const std::atomic<std::uint32_t>& number, std::uint32_t old,
                           IsNear is_near) {
    constexpr std::chrono::microseconds kLinger(1000);
    const Clock::time_point deadline = Clock::now() + kLinger;
    while (number == old && is_near() && Clock::now() < deadline) std::this_thread::yield();
    number.wait(old);
  }

  void start_threads() {
    try {
      for (; threads_ < size_; ++threads_) {
        std::thread([this, number = threads_, seen = started_.load()]() mutable {
          for (;;) {
            await_change(started_, seen, [&] { return lingering_ && number < most_active_; });
            seen = started_;
            if (number < most_active_) help();
          }
        }).detach();
      }
    } catch (const std::system_error&) {
      threads_ = size_;  // Make do with those that started.
    }
  }

  /// A job cannot end while an index is claimed, so whoever has one may read the job.
  void help() {
    std::int64_t done = 0;
    for (std::int64_t left = unclaimed_--; left > 0; left = unclaimed_--, ++done)
      (*work_)(count_ - left);
    if (done == 0 || unfinished_.fetch_sub(done) > done) return;
    ++finished_;
    finished_.notify_one();
  }

  int size_;
  std::atomic<bool> taken_{false};  // Not a mutex, since the holder's own work may ask again.
  int threads_ = 1;
  const std::function<void(std::size_t)>* work_ = nullptr;
  std::size_t count_ = 0;
  std::atomic<int> most_active_{0};
  std::atomic<bool> lingering_{false};
  std::atomic<std::int64_t> unclaimed_{0};
  std::atomic<std::int64_t> unfinished_{0};
  std::atomic<std::uint32_t> started_{0};  // Jobs, as is the other.
  std::atomic<std::uint32_t> finished_{0};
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

CpuSeries::CpuSeries() : before_(std::exchange(in_series, true)) {}

CpuSeries::~CpuSeries() {
  in_series = before_;
  pool().rest();
}

void work_in_background() { in_background = true; }

void parallel_for(std::size_t count, const std::function<void(std::size_t)>& work) {
  if (count > 1 && std::min(num_cpu_threads(), most_threads) > 1 && pool().try_run(count, work))
    return;
  for (std::size_t index = 0; index < count; ++index) work(index);
}

}  // namespace shardmesh
