// Threads that share a Device and a Transfer. `scripts/sanitize thread` finds the races.

#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <latch>
#include <numeric>

#include "shardmesh/device/cluster.h"
#include "shardmesh/device/collective_ops.h"
#include "shardmesh/device/dlpack.h"
#include "shardmesh/device/transfer.h"

namespace shardmesh {
namespace {

using Values = std::vector<std::int32_t>;
constexpr int kThreads = 8;

Values count_from(std::int32_t first, const Dims& shape) {
  Values values(num_elements(shape));
  std::iota(values.begin(), values.end(), first);
  return values;
}

Values integers_of(const Tensor& dense) {
  const auto* first = static_cast<const std::int32_t*>(dense.data());
  return {first, first + num_elements(dense.shape())};
}

DTensor spread(Device& device, Values values, const Dims& shape, const Layout& layout) {
  return device.distribute(Tensor(values.data(), DType::kInt32, {shape}), layout);
}

void on_all_threads(const std::function<void(int)>& work) {
  std::latch start(kThreads);
  std::vector<std::future<void>> threads;
  threads.reserve(kThreads);
  for (int t = 0; t < kThreads; ++t) {
    threads.push_back(std::async(std::launch::async, [&, t] {
      start.arrive_and_wait();
      work(t);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

class ThreadsTest : public ::testing::Test {
 protected:
  const Mesh mesh_ = create_mesh({{"x", 2}, {"y", 2}});
  const Layout rows_{{Split{{"x", "y"}}, Split{}}, mesh_};
  const Layout tiles_{{Split{{"y"}}, Split{{"x"}}}, mesh_};
  const Dims large_{512, 600};  // Enough for the thread pool.
};

TEST_F(ThreadsTest, ShareADeviceWhileItsCachesAreEvictedAndEmptied) {
  constexpr int kSteps = 60;
  Device device({.max_cached_plans = 8});
  on_all_threads([&](int thread) {
    for (int step = 0; step < kSteps; ++step) {
      const Dims shape = step % 30 == 0 ? large_ : Dims{5 + step % 3, 7};
      const Values values = count_from(1000 * thread + step, shape);
      const DTensor moved = device.relayout(spread(device, values, shape, rows_), tiles_);
      ASSERT_TRUE(integers_of(device.gather(all_gather(moved, {"x"}, {}, device))) == values);
      if (step % kThreads == thread) device.empty_cache();
      if (step % 20 == thread) set_logical_gpus(0);  // Makes every plan stale.
      Device::synchronize();
    }
  });
  const DeviceStats stats = device.stats();
  EXPECT_EQ(stats.plan_hits + stats.plan_misses, 4 * kThreads * kSteps);
  EXPECT_LE(stats.plans_cached, 8);
  EXPECT_EQ(stats.allocator.bytes_in_use, 0);
}

TEST_F(ThreadsTest, ShareATransferAndItsSource) {
  constexpr int kRuns = 4;
  Device device;
  const Values values = count_from(0, large_);
  const DTensor source = spread(device, values, large_, rows_);
  const DTensor out = spread(device, count_from(1, large_), large_, tiles_);
  Transfer transfer({source}, {out}, {}, device);
  const std::int64_t launches = device.stats().launches;
  on_all_threads([&](int /*thread*/) {
    for (int run = 0; run < kRuns; ++run) transfer.run();
    EXPECT_TRUE(integers_of(device.gather(source)) == values);
  });
  EXPECT_EQ(device.stats().launches - launches, kThreads * (kRuns + 1));
  EXPECT_TRUE(integers_of(device.gather(out)) == values);
}

TEST_F(ThreadsTest, UseTensorsCapsulesAndTransfersAfterTheirDeviceHasGone) {
  const Dims shape{4, 6};
  const Values values = count_from(0, shape);
  auto device = std::make_unique<Device>();
  const DTensor out = device->empty(shape, DType::kInt32, tiles_);
  Transfer transfer({spread(*device, values, shape, rows_)}, {out}, {}, *device);
  std::vector<void*> capsules(kThreads);
  for (int t = 0; t < kThreads; ++t) {
    const DTensor own = spread(*device, count_from(t, shape), shape, rows_);
    capsules[t] = dlpack::to_managed(own.component(0), dlpack::Abi::kVersioned, false);
  }
  device.reset();

  on_all_threads([&](int thread) {
    transfer.run();
    const Tensor row =
        dlpack::from_managed(capsules[thread], dlpack::Abi::kVersioned, {}, Mutability::kWritable);
    EXPECT_EQ(integers_of(row), count_from(thread, {6}));
  });
  EXPECT_EQ(integers_of(Device().gather(out)), values);
}

}  // namespace
}  // namespace shardmesh
