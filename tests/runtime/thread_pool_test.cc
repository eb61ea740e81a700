#include "shardmesh/runtime/cpu/thread_pool.h"

#include <gtest/gtest.h>

#include <future>
#include <optional>
#include <vector>

namespace shardmesh {
namespace {

// The counts are plain, so `scripts/sanitize thread` also checks the order that a job promises.
TEST(ThreadPoolTest, EachIndexRunsOnceAndBeforeItsJobReturns) {
  const auto run_jobs = [](bool in_series) {
    std::optional<CpuSeries> series;
    if (in_series) series.emplace();
    for (int job = 0; job < 5000; ++job) {
      std::vector<int> runs(job % 37);
      parallel_for(runs.size(), [&](std::size_t index) { ++runs.at(index); });
      ASSERT_EQ(runs, std::vector<int>(runs.size(), 1)) << "job " << job;
    }
  };
  run_jobs(false);
  run_jobs(true);
  const auto rival = std::async(std::launch::async, run_jobs, true);
  run_jobs(false);
  rival.wait();
}

}  // namespace
}  // namespace shardmesh
