#include "shardmesh/plan/region.h"

#include <gtest/gtest.h>

#include "shardmesh/plan/lattice.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::testing {
namespace {

TEST(RegionTest, AComposedRegionHasEachPairThatBothShareOnce) {
  int met = 0;
  for (int seed = 0; seed < 5000 && !HasFailure(); ++seed) {
    Random random(seed);
    const Region first = random.region(200, 60);
    const Region second = random.region(60, 200);
    const auto earlier = pairs_of({first});
    std::map<std::int64_t, std::int64_t> expected;
    for (const auto& [z, y] : pairs_of({second})) {
      if (earlier.contains(y)) expected[z] = earlier.at(y);
    }
    Regions composed;
    compose(first, second, composed);
    std::int64_t count = 0;
    for (const Region& region : composed) count += region.num_elements();
    EXPECT_EQ(pairs_of(composed), expected) << seed;
    EXPECT_EQ(count, std::ssize(expected)) << seed;
    met += count > 1 ? 1 : 0;
  }
  EXPECT_GT(met, 500);
}

TEST(RegionTest, ASliceOfASliceIsOneRegionAtAnySize) {
  constexpr std::int64_t kSide = 1'000'000'000;
  // t[1:, 2:] of a square, and then every third row of its columns 5 to 8.
  const Region outer{kSide + 2, 0, {{kSide - 1, kSide, kSide - 2}, {kSide - 2, 1, 1}}};
  const Region inner{5, 0, {{kSide / 3, 3 * (kSide - 2), 4}, {4, 1, 1}}};
  Regions composed;
  compose(outer, inner, composed);
  EXPECT_EQ(composed, (Regions{{kSide + 7, 0, {{kSide / 3, 3 * kSide, 4}, {4, 1, 1}}}}));
}

TEST(RegionTest, AReshapeFactorsDimensionsWhereItCanAndCutsRowsWhereItCannot) {
  const auto boxes = [](const Dims& from, const Dims& to) {
    return std::ssize(unravel(Region::run(0, 0, num_elements(from)), from, to));
  };
  EXPECT_EQ(boxes({1 << 20, 1 << 20}, {1 << 10, 1 << 25, 1 << 5}), 1);
  EXPECT_LE(boxes({2'000'000'000, 3}, {3'000'000'000, 2}), 4);
  EXPECT_LE(boxes({1000, 1001}, {1001, 1000}), 2000);
}

TEST(RegionTest, EvenStepsFoldIntoOneRegion) {
  const Regions runs = {Region::run(0, 0, 2), Region::run(5, 2, 2), Region::run(10, 4, 2),
                        Region::run(16, 6, 2)};
  EXPECT_EQ(fold(runs), (Regions{{0, 0, {{3, 5, 2}, {2, 1, 1}}}, Region::run(16, 6, 2)}));
}

}  // namespace
}  // namespace shardmesh::testing
