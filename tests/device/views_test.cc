// Views and halos through the C++ interface.

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <numeric>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/device/shardmesh.h"
#include "shardmesh/tests/support/int_tensors.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::testing {
namespace {

/// 0, 1, 2 and so on.
DTensor counting(const Dims& shape, const char* layout) {
  Dims values(num_elements(shape));
  std::iota(values.begin(), values.end(), 0);
  return distribute(view(values, shape), Layout::parse(layout));
}

TEST(ViewsTest, AChainIsASourceOfARelayout) {
  const DTensor t = counting({3, 4}, "x=2,y=2:[x,y(cyclic)]");
  const View column = slice(t, {Ellipsis(), -1});
  const View chain = pad(stack({column, flip(roll(column, 1))}, 1), {{0, 0}, {1, 0}}, -5);
  EXPECT_EQ(values_of(gather(relayout(transpose(chain), Layout::parse("x=3:[_,x]")))),
            (Dims{-5, -5, -5, 3, 7, 11, 7, 3, 11}));
  EXPECT_THROW(slice(t, {3}), OutOfRange);
}

TEST(ViewsTest, ATransferTakesTensorsAndViewsInBraces) {
  const DTensor flat = counting({4}, "x=2:[x]");
  const DTensor out = zeros({2, 4}, DType::kInt64, Layout::parse("x=2:[_,x]"));
  Transfer({reshape(flat, {2, -1})}, {slice(out, {Slice(), Slice{.start = 1, .step = 2}})}).run();
  EXPECT_EQ(values_of(gather(out)), (Dims{0, 0, 0, 1, 0, 2, 0, 3}));
  Transfer({flat}, {slice(out, {0})}).run();
  EXPECT_EQ(values_of(gather(out)), (Dims{0, 1, 2, 3, 0, 2, 0, 3}));
  EXPECT_EQ(plan(roll(flat, 1), flat.layout()).total_traffic().bytes_received, (Dims{8, 8}));
}

TEST(ViewsTest, ViewsAreSavedAndLoaded) {
  const std::string folder = ::testing::TempDir() + "views-" + std::to_string(getpid());
  const DTensor t = counting({2, 3}, "x=2:[_,x]");
  save(folder, {{"plain", t}, {"twice", concat({t, flip(t)}, 1)}});
  const DTensor out = zeros({8}, DType::kInt64, Layout::parse("x=2:[x(zigzag)]"));
  load_into(folder, {{"twice", pad(reshape(out, {2, 4}), {{0, 0}, {1, 1}})}});
  std::filesystem::remove_all(folder);
  EXPECT_EQ(values_of(gather(out)), (Dims{1, 2, 5, 4, 4, 5, 2, 1}));
}

TEST(ViewsTest, AHaloFillsARimThatIsWiderThanItsNeighbour) {
  Halo halo({4}, DType::kInt64, Layout::parse("x=3:[x(balanced)]"), {2}, {true});
  relayout_into(counting({4}, "x=1:[_]"), halo.interior());
  halo.exchange();
  EXPECT_EQ(values_of(halo.components()[0]), (Dims{2, 3, 0, 1, 2, 3}));
  EXPECT_EQ(values_of(halo.components()[2]), (Dims{1, 2, 3, 0, 1}));
}

}  // namespace
}  // namespace shardmesh::testing
