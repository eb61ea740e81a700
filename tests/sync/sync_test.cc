#include "shardmesh/sync/sync.h"

#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <future>
#include <numeric>

#include "shardmesh/device/shardmesh.h"
#include "shardmesh/sync/data/feed.h"
#include "shardmesh/sync/destinations.h"
#include "shardmesh/sync/net/server.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::sync {
namespace {

using Floats = std::vector<float>;

Tensor over(Floats& values, Dims shape) {
  return {values.data(), DType::kFloat32, {.shape = std::move(shape)}};
}

TEST(SyncTest, TwoRanksServeABoxOfTheirTensor) {
  const std::string folder = ::testing::TempDir() + "sync-" + std::to_string(random_id());
  std::array<Floats, 2> rows = {Floats{0, 1, 2}, Floats{3, 4, 5}};
  const auto publish = [&](int rank) {
    Publisher publisher({{"w", Part(over(rows[rank], {1, 3}), {2, 3}, {rank, 0})}},
                        {.directory = folder, .rank = rank, .size = 2}, {.address = "127.0.0.1"});
    return publisher.publish(8);
  };
  std::array ranks = {std::async(std::launch::async, publish, 0),
                      std::async(std::launch::async, publish, 1)};

  Floats columns(4);
  Subscriber subscriber({{"w", Part(over(columns, {2, 2}), {2, 3}, {0, 1})}},
                        {.directory = folder, .verify = true}, {.name = "server"});
  EXPECT_EQ(subscriber.published().at("w").shape, (Dims{2, 3}));
  EXPECT_EQ(subscriber.pull(), 8);
  EXPECT_EQ(columns, (Floats{1, 2, 4, 5}));
  for (auto& rank : ranks) EXPECT_EQ(rank.get().delivered, std::vector<std::string>{"server"});

  EXPECT_THROW(subscriber.pull({.timeout = 0.01}), Timeout);
  EXPECT_EQ(subscriber.version(), std::nullopt);
  std::filesystem::remove_all(folder);
}

wire::Shelf shelf_at(const std::string& host, int pid, const std::string& gpu,
                     bool has_nccl = true) {
  wire::Shelf shelf;
  wire::Place& place = *shelf.mutable_address()->mutable_place();
  place.set_host(host);
  place.set_neighbourhood(host);
  place.set_gpu_container(host);
  place.set_nccl_host(host);
  place.set_pid(pid);
  shelf.set_gpu_uuid(gpu);
  shelf.set_has_nccl(has_nccl);
  return shelf;
}

TEST(RouteTest, FollowsFromWhereBothEndsAre) {
  const wire::Shelf gpu = shelf_at("a", 1, "0");
  EXPECT_EQ(choose_route(gpu, shelf_at("a", 2, "0")), wire::CUDA_IPC);
  EXPECT_EQ(choose_route(gpu, shelf_at("a", 1, "0")), wire::SHARED_MEMORY);
  EXPECT_EQ(choose_route(gpu, shelf_at("a", 2, "1")), wire::NCCL);
  EXPECT_EQ(choose_route(gpu, shelf_at("b", 2, "1")), wire::NCCL);
  EXPECT_EQ(choose_route(gpu, shelf_at("a", 2, "1", false)), wire::SHARED_MEMORY);
  EXPECT_EQ(choose_route(gpu, shelf_at("b", 2, "1", false)), wire::TCP);
  EXPECT_EQ(choose_route(gpu, shelf_at("a", 2, "")), wire::SHARED_MEMORY);
  EXPECT_EQ(choose_route(gpu, shelf_at("b", 2, "")), wire::TCP);
}

TEST(VatsTest, ValuesThatAreMappedGiveTheSameCodesWithoutStaging) {
  const Dims shape = {256, 160};
  Floats values(num_elements(shape));
  std::iota(values.begin(), values.end(), -9000.5F);
  const Part source(over(values, shape));
  const std::vector<Holding> held = {{"w", shape, DType::kFloat32, pieces_of(source)}};

  const Layout layout = Layout::replicated(create_mesh({{"x", 1}}), 2);
  const Quantized expected = empty_quantized(shape, layout, "fp8");
  default_device().relayout_into(source.view, expected);
  const Quantized filled = empty_quantized(shape, layout, "fp8");
  const Destinations destinations(Parts{{"w", filled}});
  Wants wants(destinations, catalogue_of(held, {}), 1 << 20);

  // As from two publishing ranks, whose shards end inside a block.
  std::vector<Inflow> inflows;
  for (const Range rows : {Range{0, 100}, Range{100, 256}}) {
    const Extent box = {rows, {0, 160}};
    inflows.push_back({1, held[0].pieces[0].span_of(box), DType::kFloat32,
                       wants.all().back().holding.pieces.at(0).span_of(box)});
  }
  ASSERT_TRUE(wants.vats().plan_bypass(inflows));
  Porter porter(Memory::host(), nullptr);
  wants.vats().bypass([&](Memory) -> Porter& { return porter; });
  for (const int plane : {0, 1}) {
    const auto bytes = [&](const Quantized& q) { return q.planes()[plane].storage()[0].data; };
    EXPECT_EQ(std::memcmp(bytes(filled), bytes(expected), plane == 0 ? values.size() : 16), 0);
  }

  // The publisher's cast would be skipped.
  for (Inflow& inflow : inflows) inflow.published = DType::kFloat16;
  EXPECT_FALSE(wants.vats().plan_bypass(inflows));
}

}  // namespace
}  // namespace shardmesh::sync
