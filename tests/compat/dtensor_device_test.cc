// The C++ side of creation, defaults, sparse tensors, the iterator and the queue.

#include "shardmesh/compat/dtensor_device.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "shardmesh/device/shardmesh.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh {
namespace {

Tensor view(Dims& values, Dims shape) {
  return {values.data(), DType::kInt64, {std::move(shape), {}, Memory::host()}};
}

Dims values_of(const Tensor& dense) {
  const auto* data = static_cast<const std::int64_t*>(dense.data());
  return {data, data + num_elements(dense.shape())};
}

TEST(DefaultScopeTest, TheLatestLivingScopeWinsWhateverOrderTheyEndIn) {
  const Layout rows = Layout::parse("x=2:[x]");
  std::optional<DefaultScope> outer(rows);
  std::optional<DefaultScope> inner(rows.mesh());
  EXPECT_EQ(empty({4}, DType::kInt8).layout(), Layout::replicated(rows.mesh(), 1));
  const DefaultScope last(rows);
  outer.reset();
  inner.reset();
  Dims values = {1, 2, 3};
  EXPECT_EQ(distribute(view(values, {3})).layout(), rows);
  EXPECT_EQ(values_of(gather(full({3}, -7, DType::kInt64))), (Dims{-7, -7, -7}));
}

TEST(CreationTest, RandomValuesDoNotDependOnTheLayout) {
  const auto draw = [](std::string_view layout) {
    const Uniform dice{.seed = 3, .low = 1, .high = 7};
    return values_of(gather(random_uniform({9, 5}, DType::kInt64, dice, Layout::parse(layout))));
  };
  const Dims whole = draw("x=1:[_,_]");
  EXPECT_EQ(draw("x=2,y=3:[x(segments=4+5),y]"), whole);
  EXPECT_EQ(*std::min_element(whole.begin(), whole.end()), 1);
  EXPECT_EQ(*std::max_element(whole.begin(), whole.end()), 6);
}

TEST(SparseTest, EntriesMoveToTheShardsThatHoldThem) {
  Dims indices = {1, 0, 0, 3};
  Dims values = {5, 6};
  const SparseDTensor rows = distribute(
      SparseTensor{view(indices, {2, 2}), view(values, {2}), {2, 4}}, Layout::parse("x=2:[x,_]"));
  const SparseDTensor columns = relayout(rows, Layout::parse("x=2:[_,x]"));
  EXPECT_EQ(values_of(unpack(columns)[1].indices), (Dims{0, 1}));
  EXPECT_EQ(values_of(gather(columns)), (Dims{0, 0, 0, 6, 5, 0, 0, 0}));
}

TEST(IteratorTest, YieldsEachBatchOfAReusedBuffer) {
  Dims buffer = {0, 0};
  DistributedIterator iterator([&]() -> std::optional<std::vector<DistributedIterator::Element>> {
    if (++buffer[1] > 3) return std::nullopt;
    return std::vector<DistributedIterator::Element>{view(buffer, {2})};
  });
  iterator.set_element_layouts({Layout::parse("x=2:[x]")});
  Dims seen;
  while (const auto batch = iterator.next()) seen.push_back(values_of(gather(batch->at(0)))[1]);
  EXPECT_EQ(seen, (Dims{1, 2, 3}));
}

TEST(WorkerTest, SubmitWaitsWhileTheLimitIsReached) {
  Worker worker(Worker::Order::kFree, 2);
  std::promise<void> gate;
  const auto held = [opened = gate.get_future().share()] {
    opened.wait();
    return Worker::Tensors{};
  };
  const Worker::Future first = worker.submit(held);
  worker.submit(held);
  std::atomic<bool> opened = false;
  std::thread third([&] {
    worker.submit(held);
    EXPECT_TRUE(opened);
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_FALSE(first.done());
  EXPECT_EQ(worker.in_flight(), 2);
  opened = true;
  gate.set_value();
  third.join();
  worker.synchronize();
  EXPECT_EQ(worker.peak_in_flight(), 2);
}

TEST(DTensorDeviceTest, ThreadsShareAnAsynchronousDevice) {
  const auto device = DTensorDevice::allocate("device", /*is_async=*/true, /*in_flight_limit=*/4);
  const Layout rows = Layout::parse("x=2:[x]");
  device->add_mesh(rows.mesh());
  const auto work = [&](std::int64_t own) {
    Dims low = {own};
    Dims high = {-own};
    DTensorDevice::Operand tensor = device->pack({view(low, {1}), view(high, {1})}, rows);
    for (int step = 0; step < 50; ++step) {
      const Layout target = step % 2 == 0 ? Layout::replicated(rows.mesh(), 1) : rows;
      tensor = std::get<PendingDTensor>(device->relayout(tensor, target));
    }
    EXPECT_EQ(values_of(gather(std::get<PendingDTensor>(tensor).result())), (Dims{own, -own}));
  };
  std::vector<std::thread> threads;
  for (int t = 1; t <= 8; ++t) threads.emplace_back(work, t);
  for (std::thread& thread : threads) thread.join();
  device->relayout(zeros({2}, DType::kInt8, rows), Layout::parse("x=2:[x,_]"));
  EXPECT_REFUSED(device->synchronize(), "has rank 2");
}

}  // namespace
}  // namespace shardmesh
