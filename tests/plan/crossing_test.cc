// What crosses the bus. `box_test.cc` checks the values of random trips.

#include "shardmesh/plan/crossing.h"

#include <gtest/gtest.h>

#include "shardmesh/plan/schedule.h"

namespace shardmesh::testing {
namespace {

constexpr std::int64_t kBerth = 1 << 20;
constexpr std::int64_t kHeight = 16384;

/// The first `count` of the 8 column shards of a float32 matrix of 64 columns, which has base 1.
std::vector<BoxOp> column_uploads(int count, DType to = DType::kFloat32) {
  std::vector<BoxOp> ops;
  ops.reserve(count);
  for (int shard = 0; shard < count; ++shard) {
    ops.push_back({{kHeight, 8},
                   {{{1, std::int64_t{32} * shard}, {256, 4}}},
                   {dense_operand({2 + shard, 0}, {kHeight, 8}, to)},
                   DType::kFloat32,
                   to});
  }
  return ops;
}

std::int64_t bytes_on_bus(const std::vector<Trip>& trips) {
  std::int64_t bytes = 0;
  for (const Trip& trip : trips) {
    for (const Trip::Run& run : trip.runs) bytes += run.bytes;
  }
  return bytes;
}

TEST(CrossingTest, AContiguousCopyIsOnlyRuns) {
  const BoxOp copy{{2 * kBerth + 5}, {{{1, 3}, {1}}}, {{{2, 7}, {1}}}};
  const std::vector<Trip> trips = cut_into_trips({copy}, Bound::kForHost, kBerth);
  ASSERT_EQ(trips.size(), 3);
  for (std::int64_t t = 0; t < 3; ++t) {
    EXPECT_TRUE(trips[t].on_host.empty() && trips[t].on_gpu.empty());
    EXPECT_EQ(trips[t].runs.at(0).gpu, (Address{1, 3 + t * kBerth}));
    EXPECT_EQ(trips[t].runs.at(0).host, (Address{2, 7 + t * kBerth}));
  }
  EXPECT_EQ(bytes_on_bus(trips), 2 * kBerth + 5);
}

TEST(CrossingTest, ColumnsCrossAsWholeRowsAndTheGpuCutsThem) {
  const std::vector<Trip> trips = cut_into_trips(column_uploads(8), Bound::kForGpu, kBerth);
  ASSERT_EQ(trips.size(), 4);
  for (std::int64_t t = 0; t < 4; ++t) {
    EXPECT_TRUE(trips[t].on_host.empty());
    EXPECT_EQ(trips[t].on_gpu.size(), 8);
    ASSERT_EQ(trips[t].runs.size(), 1);
    EXPECT_EQ(trips[t].runs[0].host, (Address{1, t * kBerth}));
  }
}

TEST(CrossingTest, OnlyTheWantedBytesCrossAndInTheNarrowerDtype) {
  const auto bytes = [](std::vector<BoxOp> ops) {
    return bytes_on_bus(cut_into_trips(std::move(ops), Bound::kForGpu, kBerth));
  };
  EXPECT_EQ(bytes(column_uploads(3)), kHeight * 24 * 4);
  EXPECT_EQ(bytes(column_uploads(8, DType::kBFloat16)), kHeight * 64 * 2);
  EXPECT_EQ(bytes(column_uploads(8, DType::kFloat64)), kHeight * 64 * 4);
  std::vector<BoxOp> with_gap = column_uploads(3);
  with_gap.erase(with_gap.begin() + 1);
  EXPECT_EQ(bytes(with_gap), kHeight * 16 * 4);
}

TEST(CrossingTest, SmallTensorsShareOneCopy) {
  std::vector<BoxOp> ops;
  ops.reserve(1000);
  for (int t = 0; t < 1000; ++t)
    ops.push_back({{512}, {{{1 + t, 0}, {1}}}, {{{2000 + t, 0}, {1}}}});
  const std::vector<Trip> trips = cut_into_trips(ops, Bound::kForGpu, kBerth);
  ASSERT_EQ(trips.size(), 1);
  ASSERT_EQ(trips[0].runs.size(), 1);
  EXPECT_EQ(trips[0].runs[0].host.base, kScratchBase);
  EXPECT_EQ(trips[0].runs[0].bytes, 512000);
}

}  // namespace
}  // namespace shardmesh::testing
