// The public C++ interface, on the CPU.

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "shardmesh/device/shardmesh.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh {
namespace {

using Floats = std::vector<float>;

/// Keeps account of its blocks, and refuses to pass a limit.
class LedgerAllocator final : public Allocator {
 public:
  void* allocate(Memory memory, std::int64_t bytes, AllocationStream /*stream*/) override {
    const std::lock_guard lock(mutex_);
    EXPECT_EQ(memory, Memory::host());
    EXPECT_GT(bytes, 0);
    if (bytes > limit) throw OutOfMemory("over the limit");
    return blocks.emplace(std::malloc(bytes), bytes).first->first;
  }

  void deallocate(void* block, Memory /*memory*/, std::int64_t bytes,
                  AllocationStream /*stream*/) noexcept override {
    const std::lock_guard lock(mutex_);
    EXPECT_EQ(blocks[block], bytes);
    blocks.erase(block);
    std::free(block);
  }

  std::map<void*, std::int64_t> blocks;
  std::int64_t limit = 1 << 20;

 private:
  std::mutex mutex_;
};

Tensor view(Floats& values, Dims shape) {
  return {values.data(), DType::kFloat32, {.shape = std::move(shape)}};
}

Floats floats_of(const Tensor& dense) {
  const auto* first = static_cast<const float*>(dense.data());
  return {first, first + num_elements(dense.shape())};
}

class ApiTest : public ::testing::Test {
 protected:
  const Mesh mesh = create_mesh({{"x", 2}});
  const Layout rows = Layout::from_specs({"x", "unsharded"}, mesh);
  const Layout columns = Layout::from_specs({"unsharded", "x"}, mesh);
  Floats matrix{0, 1, 2, 3, 4, 5};
  const Tensor whole = view(matrix, {3, 2});
};

TEST_F(ApiTest, RelayoutGivesEachDeviceItsShard) {
  const DTensor moved = relayout(distribute(whole, rows), columns);
  const std::vector<Tensor> shards = unpack(moved);

  ASSERT_EQ(shards.size(), 2);
  EXPECT_EQ(floats_of(shards[0]), Floats({0, 2, 4}));
  EXPECT_EQ(floats_of(shards[1]), Floats({1, 3, 5}));
  EXPECT_EQ(shards[1].device(), "CPU:1");
  EXPECT_EQ(floats_of(gather(moved)), matrix);
}

TEST_F(ApiTest, PackAliasesAndRelayoutNeverDoes) {
  Floats top{0, 1, 2, 3};
  Floats bottom{4, 5};
  const DTensor packed = pack({view(top, {2, 2}), view(bottom, {1, 2})}, rows);
  const DTensor copied = relayout(packed, rows);
  bottom[1] = 9;

  EXPECT_EQ(packed.shape(), Dims({3, 2}));
  EXPECT_EQ(packed.component(1).data(), bottom.data());
  EXPECT_EQ(floats_of(gather(packed)), Floats({0, 1, 2, 3, 4, 9}));
  EXPECT_EQ(floats_of(gather(copied)), matrix);
}

TEST_F(ApiTest, StridesMayTransposeAndReverse) {
  const Tensor turned(&matrix[1], DType::kFloat32, {.shape = {2, 3}, .strides = {-1, 2}});
  EXPECT_EQ(floats_of(gather(distribute(turned, columns))), Floats({1, 3, 5, 0, 2, 4}));
}

TEST_F(ApiTest, PendingAverageIsReducedIntoShards) {
  Floats other{2, 3, 4, 5, 6, 7};
  const Layout pending(Layout::replicated(mesh, 2).splits(), mesh, {{"x"}, Reduction::kAvg});
  const DTensor mean = relayout(pack({whole, view(other, {3, 2})}, pending), rows);

  EXPECT_EQ(floats_of(mean.component(0)), Floats({1, 2, 3, 4}));
  EXPECT_EQ(floats_of(mean.component(1)), Floats({5, 6}));
}

TEST_F(ApiTest, BatchSharesOneLaunchAndCasts) {
  Device device;
  const std::vector tensors{distribute(whole, rows), distribute(whole, columns)};
  const std::vector layouts{columns, rows};
  const std::vector<DTensor> moved = device.relayout(tensors, layouts, {.dtype = DType::kFloat64});

  EXPECT_EQ(device.stats().launches, 1);
  EXPECT_EQ(static_cast<const double*>(moved[0].component(1).data())[2], 5.0);
  EXPECT_EQ(static_cast<const double*>(moved[1].component(1).data())[0], 4.0);
}

TEST_F(ApiTest, TransferRereadsItsSourceAndAllocatesNothing) {
  Device device;
  Floats left(3);
  Floats right(3);
  const DTensor source = distribute(whole, rows);
  Transfer transfer({source}, {pack({view(left, {3, 1}), view(right, {3, 1})}, columns)}, {},
                    device);
  transfer.run();
  EXPECT_EQ(right, Floats({1, 3, 5}));

  static_cast<float*>(source.component(1).data())[1] = 9;
  transfer.run();
  EXPECT_EQ(right, Floats({1, 3, 9}));
  EXPECT_EQ(device.stats().allocator.allocations, 0);
}

TEST_F(ApiTest, OwnerLivesAsLongAsAnyView) {
  auto owner = std::make_shared<Floats>(Floats{7, 8});
  const std::weak_ptr<Floats> watch = owner;
  std::optional<Tensor> component;
  {
    const Tensor tensor(owner->data(), DType::kFloat32, {.shape = {2}}, owner);
    owner.reset();
    component = pack({tensor, tensor}, Layout::replicated(mesh, 1)).component(1);
  }
  ASSERT_FALSE(watch.expired());
  EXPECT_EQ(floats_of(*component), Floats({7, 8}));
  component.reset();
  EXPECT_TRUE(watch.expired());
}

TEST_F(ApiTest, OwnAllocatorServesResultsThatOutliveTheDevice) {
  const auto ledger = std::make_shared<LedgerAllocator>();
  std::optional<DTensor> moved;
  {
    Device device({.allocator = ledger});
    moved = device.relayout(device.distribute(whole, rows), columns);
    EXPECT_EQ(device.stats().allocator.allocations, 0);
  }
  ASSERT_EQ(ledger->blocks.size(), 1);
  EXPECT_EQ(moved->component(0).data(), ledger->blocks.begin()->first);
  EXPECT_EQ(floats_of(gather(*moved)), matrix);
  moved.reset();
  EXPECT_TRUE(ledger->blocks.empty());
}

TEST_F(ApiTest, AllocatorsRefusalLeavesTheDeviceUsable) {
  const auto ledger = std::make_shared<LedgerAllocator>();
  Device device({.allocator = ledger});
  const DTensor source = device.distribute(whole, rows);

  ledger->limit = 0;
  EXPECT_THROW(device.relayout(source, columns), OutOfMemory);
  EXPECT_EQ(ledger->blocks.size(), 1);
  ledger->limit = 1 << 20;
  EXPECT_EQ(floats_of(device.gather(device.relayout(source, columns))), matrix);
}

TEST_F(ApiTest, ThreadsShareADeviceAndItsAllocator) {
  const auto ledger = std::make_shared<LedgerAllocator>();
  Device device({.allocator = ledger});
  const DTensor source = distribute(whole, rows);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 50; ++i) {
        EXPECT_EQ(floats_of(device.relayout(source, columns).component(1)), Floats({1, 3, 5}));
      }
    });
  }
  threads.clear();

  EXPECT_EQ(device.stats().plan_hits + device.stats().plan_misses, 200);
  EXPECT_EQ(device.stats().plans_cached, 1);
  EXPECT_TRUE(ledger->blocks.empty());
}

TEST_F(ApiTest, ACopyMayNotOverlapItsSource) {
  Floats values = {1, 2, 3, 4};
  const auto pair_at = [&](int start) {
    return Tensor(values.data() + start, DType::kFloat32, {.shape = {2}});
  };
  EXPECT_THROW(default_device().copy_into(pair_at(0), pair_at(1)), InvalidArgument);
  default_device().copy_into(pair_at(0), pair_at(2));
  EXPECT_EQ(values, (Floats{1, 2, 1, 2}));
}

TEST_F(ApiTest, BadArgumentsAreRefusedBeforeAnyWrite) {
  const DTensor source = distribute(whole, rows);
  Floats constant(6, 9);
  const Tensor read_only(constant.data(), DType::kFloat32,
                         {.shape = {3, 2}, .mutability = Mutability::kReadOnly});

  EXPECT_REFUSED(relayout_into(source, pack({read_only, read_only}, Layout::replicated(mesh, 2))),
                 "read-only");
  EXPECT_EQ(constant, Floats(6, 9));
  EXPECT_REFUSED(relayout_into(source, source), "overlap");
  EXPECT_REFUSED(pack({whole}, rows), "pack: ");
  EXPECT_REFUSED(Tensor(nullptr, DType::kFloat32, {.shape = {3}}), "null pointer");
  EXPECT_REFUSED(Tensor(matrix.data(), DType::kFloat32, {.shape = {3, 2}, .strides = {1}}),
                 "one for each dimension");
}

}  // namespace
}  // namespace shardmesh
