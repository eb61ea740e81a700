// The C++ interfaces of packages and map_shards; the Python tests cover their behaviour.

#include "shardmesh/kernels/package.h"

#include <gtest/gtest.h>

#include <numeric>

#include "shardmesh/device/shardmesh.h"
#include "shardmesh/kernels/map_shards.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::kernels {
namespace {

/// 1, 2, 3, 4 and 5, on four devices: the last has none.
DTensor one_to_five(const std::string& device_type) {
  std::vector<std::int32_t> values = {1, 2, 3, 4, 5};
  const Mesh mesh = create_mesh({{"x", 4}}, {.devices = std::vector(4, device_type + ":0")});
  return distribute(Tensor(values.data(), DType::kInt32, {{5}}), Layout({{{"x"}}}, mesh));
}

std::int32_t scalar_in(const DTensor& tensor) {
  return *static_cast<const std::int32_t*>(gather(tensor).data());
}

TEST(MapShardsTest, SumsEachShardAndLeavesTheTotalPending) {
  const auto sum = [](const std::vector<Tensor>& shards) {
    const auto* values = static_cast<const std::int32_t*>(shards[0].data());
    const auto total =
        std::make_shared<std::int32_t>(std::accumulate(values, values + shards[0].shape()[0], 0));
    return std::vector{Tensor(total.get(), DType::kInt32, {}, total)};
  };
  const DTensor total = map_shards(sum, {{one_to_five("CPU")}}, Rule::parse("k->"))[0];
  EXPECT_EQ(total.layout().partial(), (Partial{{"x"}, Reduction::kSum}));
  EXPECT_EQ(scalar_in(total), 15);
}

TEST(PackageTest, ABuiltInPackageChecksItsCall) {
  const Package sum = Package::builtin("reduce_sum");
  EXPECT_EQ(sum.op_id(), "shardmesh.ReduceSum");
  EXPECT_REFUSED(sum({{"x", one_to_five("CPU")}}), "'x' is not one of its inputs");
  EXPECT_REFUSED(Package::builtin("add", {.expected_op_id = "Sub"}), "not the expected 'Sub'");
}

TEST(PackageTest, ABuiltInPackageRunsOnAGpu) {
  if (num_gpus() == 0) GTEST_SKIP() << "there is no GPU";
  const auto results = Package::builtin("reduce_sum")({{"data", one_to_five("GPU")}});
  EXPECT_EQ(results.at(0).first, "reduced");
  EXPECT_EQ(scalar_in(results[0].second), 15);
}

}  // namespace
}  // namespace shardmesh::kernels
