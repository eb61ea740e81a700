// Sharing a pool's ops among its GPUs, and cutting them into passes, must not change what they do.

#include "shardmesh/plan/pooling.h"

#include <gtest/gtest.h>

#include <array>
#include <set>

#include "shardmesh/plan/passes.h"
#include "shardmesh/runtime/backend.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::testing {
namespace {

/// Bases 1 to 3 are sources, 4 to 6 destinations, and 7 and 8 windows.
struct Memories {
  static constexpr std::int64_t kSide = 48;

  Memories() {
    std::int32_t next = 0;
    for (auto& base : values)
      std::generate_n(std::back_inserter(base), kSide * kSide, [&] { return next++; });
  }

  void run(const std::vector<BoxOp>& ops, std::int32_t window = 0) {
    std::vector<void*> bases;
    for (auto& base : values) bases.push_back(base.data());
    bases[0] = bases[window];
    backend(Memory::host()).compile(ops, bases, Pointers::kFixed)->run(bases, nullptr);
  }

  bool same_results(const Memories& other) const {
    return std::equal(values.begin() + 1, values.begin() + 7, other.values.begin() + 1);
  }

  std::array<std::vector<std::int32_t>, 9> values;
};

/// Each op writes its own band of rows, in one or more destinations.
std::vector<BoxOp> draw_ops(Random& random) {
  constexpr std::int64_t kRow = 4 * Memories::kSide;
  std::vector<BoxOp> ops;
  for (std::int64_t row = 0; row < Memories::kSide; row += 16) {
    BoxOp op{{random.between(1, 16), random.between(1, Memories::kSide)},
             {},
             {},
             DType::kInt32,
             DType::kInt32};
    for (std::int32_t base = 1; base <= 3; ++base) {
      if (random.one_in(2))
        op.sources.push_back({{base, 0}, random.one_in(2) ? Dims{kRow, 4} : Dims{4, kRow}});
      if (random.one_in(2) || (base == 3 && op.destinations.empty())) {
        op.destinations.push_back({{3 + base, row * kRow}, {kRow, 4}});
      }
    }
    ops.push_back(op);
  }
  return ops;
}

TEST(PoolingTest, TheGpusOfAPoolWriteEachElementOnce) {
  const std::vector<std::int32_t> gpu_of_base = {0, 0, 1, 2, 0, 1, 2};
  const auto written = [](const std::vector<BoxOp>& ops) {
    std::int64_t count = 0;
    for (const BoxOp& op : ops) count += num_elements(op.extent) * std::ssize(op.destinations);
    return count;
  };
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const std::vector<BoxOp> ops = draw_ops(random);
    Memories expected;
    expected.run(ops);
    Memories actual;
    std::int64_t total = 0;
    for (const std::int32_t gpu : {0, 1, 2}) {
      const std::vector<BoxOp> own = share_out(ops, gpu_of_base, gpu);
      actual.run(own);
      total += written(own);
    }
    ASSERT_TRUE(actual.same_results(expected)) << seed;
    ASSERT_EQ(total, written(ops)) << seed;
  }
}

TEST(PoolingTest, PassesKeepOffHiddenMemoryAndWithinTheWindows) {
  const Windows windows{{{7, {7, 1024}}, {8, {8, 2048}}},
                        {{1, {7, 1}}, {4, {7, 4}}, {2, {8, 2}}, {6, {8, 6}}}};
  std::size_t most_passes = 0;
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const std::vector<BoxOp> ops = draw_ops(random);
    Memories expected;
    expected.run(ops);
    Memories actual;
    std::vector<Pass> passes = cut_into_passes(ops, windows);
    most_passes = std::max(most_passes, passes.size());
    for (Pass& pass : passes) {
      for (BoxOp& op : pass.ops) {
        op.for_each_operand(
            [&](const Operand& o) { EXPECT_FALSE(windows.hidden.contains(o.address.base)); });
      }
      for (const auto& [owner, duty] : pass.duties) actual.run(duty.before, owner);
      actual.run(pass.ops);
      for (const auto& [owner, duty] : pass.duties) actual.run(duty.after, owner);
    }
    ASSERT_TRUE(actual.same_results(expected)) << seed;
    for (const auto& [owner, window] : windows.by_owner) {
      const auto& beyond = actual.values[owner];
      ASSERT_TRUE(std::equal(beyond.begin() + window.bytes / 4, beyond.end(),
                             expected.values[owner].begin() + window.bytes / 4));
    }
  }
  EXPECT_GT(most_passes, 8U);
}

TEST(PoolingTest, DevicesOfTheSameNameStayApartInAPool) {
  const Rank first{0, DeviceKind::kGpu};
  const Rank second{1, DeviceKind::kGpu};
  const Placement pooled =
      pool_ranks(Placement({{0, first, 0, 0}, {0, first, 0, 1}, {0, second, 0, 0}}),
                 {{first, first}, {second, first}});
  EXPECT_EQ(pooled.ranks(), std::vector{first});
  EXPECT_EQ(std::set(pooled.slots().begin(), pooled.slots().end()).size(), 3U);
}

}  // namespace
}  // namespace shardmesh::testing
