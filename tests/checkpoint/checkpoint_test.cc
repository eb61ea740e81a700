#include "shardmesh/checkpoint/checkpoint.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <numeric>

#include "shardmesh/checkpoint/copies.h"
#include "shardmesh/device/shardmesh.h"

namespace shardmesh {
namespace {

TEST(CheckpointTest, RowsAreSavedAndLoadedAsColumns) {
  const std::string folder = testing::TempDir() + "checkpoint_test." + std::to_string(getpid());
  std::vector<float> values(12);
  std::iota(values.begin(), values.end(), 0.0F);
  const Tensor whole(values.data(), DType::kFloat32, {.shape = {3, 4}});
  save(folder, {{"w", distribute(whole, Layout::parse("x=2:[x,_]"))}});

  const Rules rules({{"*", "[_,tp]"}}, create_mesh({{"tp", 4}}));
  const Tensor column = load(folder, rules).at("w").component(1);
  const auto* data = static_cast<const float*>(column.data());
  EXPECT_EQ(std::vector(data, data + 3), std::vector({1.0F, 5.0F, 9.0F}));

  std::filesystem::remove_all(folder);
  EXPECT_THROW(load(folder, rules), CheckpointError);
}

TEST(CheckpointTest, NestedStateIsSavedInTheBackgroundAndFillsAnother) {
  const std::string folder = testing::TempDir() + "state_test." + std::to_string(getpid());
  std::vector<float> values = {1, 2, 3, 4};
  const DTensor weight =
      distribute(Tensor(values.data(), DType::kFloat32, {.shape = {4}}), Layout::parse("x=2:[x]"));
  const PendingSave pending =
      save_async(folder, State::Dict{{"model", State::Dict{{"w", weight}, {"tied", weight}}},
                                     {"step", 7},
                                     {"seed", State::PerRank("mine")}});
  pending.wait();

  const LoadedState loaded = load_state(
      folder,
      State::Dict{{"w", Layout::parse("x=1:[_]")}, {"step", 0}, {"seed", State()}, {"epoch", 3}},
      {.rename = {{"model.*", "*"}}, .strict = false});
  const Tensor whole = loaded.state.at("w").get<View>().tensors()[0].component(0);
  const auto* data = static_cast<const float*>(whole.data());
  EXPECT_EQ(std::vector(data, data + 4), values);
  EXPECT_EQ(loaded.state.at("step").get<std::int64_t>(), 7);
  EXPECT_EQ(loaded.state.at("epoch").get<std::int64_t>(), 3);
  EXPECT_EQ(loaded.state.at("seed").get<State::PerRank>().value().get<std::string>(), "mine");
  EXPECT_EQ(loaded.missing, std::vector<std::string>{"epoch"});
  EXPECT_EQ(loaded.unexpected, std::vector<std::string>{"tied"});
  std::filesystem::remove_all(folder);
}

TEST(CheckpointTest, AWindowBeyondFourGibibytesKeepsItsAddresses) {
  using checkpoint::Portion;
  constexpr std::int64_t kRow = std::int64_t{1} << 20;
  const Portion stored = Portion::dense({{{0, 8192}}, {{0, kRow}}}, DType::kUInt8);
  const Portion right_half = Portion::dense({{{0, 8192}}, {{kRow / 2, kRow}}}, DType::kUInt8);
  std::vector<BoxOp> parts;
  checkpoint::append_window(checkpoint::copies_between(stored, right_half).at(0),
                            checkpoint::CopyEnd::kSource, {8191 * kRow, 8192 * kRow - 5}, parts);

  ASSERT_EQ(parts.size(), 1U);
  EXPECT_EQ(parts[0].extent, Dims{kRow / 2 - 5});
  EXPECT_EQ(parts[0].sources[0].address.offset, kRow / 2);
  EXPECT_EQ(parts[0].destinations[0].address.offset, 8191 * kRow / 2);
}

}  // namespace
}  // namespace shardmesh
