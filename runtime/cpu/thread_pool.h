#pragma once

#include <cstddef>
#include <functional>

namespace shardmesh {

/// The threads that CPU work uses, the caller's included: SHARDMESH_NUM_THREADS, or else one for
/// each core that the process may run on, up to 16.
int num_cpu_threads();

/// For its lifetime, has this thread's work use only a share of the machine's cores, because
/// `processes` of them are working at once.
class CpuShare {
 public:
  explicit CpuShare(std::size_t processes);
  CpuShare(const CpuShare&) = delete;
  CpuShare& operator=(const CpuShare&) = delete;
  ~CpuShare();

 private:
  int before_;
};

/// For its lifetime, this thread's jobs follow each other closely, so the threads stay awake for a
/// moment after each.
class CpuSeries {
 public:
  CpuSeries();
  CpuSeries(const CpuSeries&) = delete;
  CpuSeries& operator=(const CpuSeries&) = delete;
  ~CpuSeries();

 private:
  bool before_;
};

/// Gives this thread's later work a few threads that are kept for the background, so that it never
/// takes those of the program's own calls.
void work_in_background();

/// Calls `work` with each index below `count`, on several threads, and returns when all are done.
/// `work` must not throw. While one caller has the threads, others, and nested calls, work
/// alone.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& work);

}  // namespace shardmesh
