// The choice of GPUs and links, on declared machines with 8 GPUs.

#include "shardmesh/collectives/link_map.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <numeric>
#include <set>

#include "shardmesh/collectives/start/gpu_choice.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::testing {
namespace {

using Processes = std::vector<std::int32_t>;
using enum Arrangement::Nccl;
constexpr DeviceKind kGpu = DeviceKind::kGpu;

struct Cluster {
  Topology topology{.clients = {}};
  std::vector<Introduction> members;

  /// Adds `count` processes of a job on a host. They see `num_gpus` of its 8, from `first_gpu` on.
  Cluster& add(const std::string& job, const std::string& host, int count, int first_gpu = 0,
               int num_gpus = 8) {
    for (int local = 0; local < count; ++local) {
      topology.clients.push_back({job, topology.size_of(job)});
      Introduction& member = members.emplace_back(Introduction{
          .host = host, .locality = {.kernel = host}, .local_rank = local, .nccl_host = host});
      for (int g = 0; g < num_gpus; ++g)
        member.gpus.push_back({host + std::to_string(first_gpu + g)});
    }
    return *this;
  }

  std::vector<int> gpus() const { return choose_gpus(topology, members); }
  LinkMap map(bool has_store = true) const { return {topology, members, has_store}; }
  std::vector<Rank> ranks(DeviceKind kind) const {
    std::vector<Rank> all;
    for (std::int32_t p = 0; p < std::ssize(members); ++p) all.push_back({p, kind});
    return all;
  }
};

TEST(GpuChoiceTest, EachJobNumbersItsOwnProcessesOnAHost) {
  Cluster cluster = Cluster().add("server", "a", 2, 4, 2).add("trainer", "a", 4, 0, 4);
  EXPECT_EQ(cluster.gpus(), (std::vector{0, 1, 0, 1, 2, 3}));
  for (Introduction& member : cluster.members) member.local_rank.reset();
  EXPECT_EQ(cluster.gpus(), (std::vector{0, 1, 0, 1, 2, 3}));
}

TEST(GpuChoiceTest, TheLaunchersLocalRankCountsUnlessItIsInherited) {
  Cluster cluster = Cluster().add("worker", "a", 2).add("worker", "b", 3);
  cluster.members[0].local_rank = 6;
  cluster.members[1].local_rank = 13;
  for (const int p : {2, 3, 4}) cluster.members[p].local_rank = 0;
  cluster.members[4].wanted_gpu = 7;
  EXPECT_EQ(cluster.gpus(), (std::vector{6, 5, 0, 1, 7}));
}

TEST(GpuChoiceTest, RanksThatJoinByAnIdSpreadOverTheGpus) {
  EXPECT_EQ(choose_gpu_alone({}, {.rank = 11, .size = 16}, 8), 3);
  EXPECT_EQ(choose_gpu_alone({}, {.rank = 11, .size = 16, .local_rank = 5}, 8), 5);
  EXPECT_EQ(choose_gpu_alone(2, {.rank = 11, .size = 16, .local_rank = 5}, 8), 2);
}

TEST(GpuChoiceTest, TheLocalRankSurvivesAGivenRank) {
  setenv("LOCAL_RANK", "5", /*overwrite=*/1);
  const LaunchFacts launch = detect_launch({.rank = 1, .size = 2});
  unsetenv("LOCAL_RANK");
  EXPECT_EQ(launch.local_rank, 5);
}

TEST(LinkMapTest, AGpuIsKnownByItsUuidAndNotItsOrdinal) {
  // The server's GPUs 0 and 1 are the trainer's 2 and 3.
  const LinkMap map = Cluster().add("server", "a", 2, 2, 2).add("trainer", "a", 4).map();
  EXPECT_EQ(map.explain_gpu_link(0, 2).kind, LinkKind::kNccl);
  EXPECT_EQ(map.explain_gpu_link(0, 4).kind, LinkKind::kCudaIpc);
  EXPECT_EQ(map.explain_gpu_link(1, 5).kind, LinkKind::kCudaIpc);
}

TEST(LinkMapTest, OneProcessOnEachGpuLaunchesAndJoinsNccl) {
  Cluster cluster;
  cluster.add("server", "a", 8).add("server", "b", 8).add("trainer", "a", 8).add("trainer", "b", 8);
  const Arrangement arrangement = cluster.map().arrange(cluster.ranks(kGpu), true, 19);
  Processes servers(16);
  std::iota(servers.begin(), servers.end(), 0);
  EXPECT_EQ(arrangement.nccl, kForAll);
  EXPECT_EQ(arrangement.nccl_group, servers);
  EXPECT_EQ(arrangement.crew, (std::map<std::int32_t, std::int32_t>{{3, 3}, {19, 3}}));
  EXPECT_FALSE(arrangement.has_collectives || arrangement.uses_near || arrangement.uses_far);
}

TEST(LinkMapTest, NoNcclCommunicatorHasTwoRanksOnOneGpu) {
  int with_nccl = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    Cluster cluster = Cluster().add("worker", "a", 6).add("worker", "b", 6);
    std::vector<Rank> ranks;
    for (std::int32_t p = 0; p < 12; ++p) {
      cluster.members[p].wanted_gpu = random.between(0, 7);
      if (random.one_in(6)) cluster.members[p].locality.container = "other";
      if (random.one_in(8)) ranks.push_back({p, DeviceKind::kCpu});
      if (p < 2 || random.one_in(2)) ranks.push_back({p, kGpu});
    }
    const LinkMap map = cluster.map();
    const Arrangement first = map.arrange(ranks, true, 0);
    std::set<std::pair<std::string, int>> gpus;
    for (const std::int32_t p : first.nccl_group) gpus.emplace(map.member(p).host, map.gpu(p));
    ASSERT_EQ(gpus.size(), first.nccl_group.size()) << seed;
    const Arrangement second = map.arrange(ranks, true, 1);
    ASSERT_TRUE(first.pools == second.pools && first.nccl_group == second.nccl_group) << seed;
    with_nccl += first.nccl == kUnused ? 0 : 1;
  }
  EXPECT_GT(with_nccl, 1000);
}

TEST(LinkMapTest, ProcessesThatShareAGpuButNoMemoryGoByTheHost) {
  Cluster cluster = Cluster().add("worker", "a", 2, 0, 1);
  cluster.members[1].locality.gpu_container = "other";
  const Arrangement arrangement = cluster.map().arrange(cluster.ranks(kGpu), true, 0);
  EXPECT_TRUE(arrangement.pools.empty() && arrangement.nccl == kUnused && arrangement.uses_near);
  EXPECT_EQ(cluster.map().explain_gpu_link(0, 1).kind, LinkKind::kSharedMemory);
}

TEST(LinkMapTest, PeerAccessPoolsOnlyGpusThatAllReachEachOther) {
  Cluster cluster = Cluster().add("worker", "a", 8);
  EXPECT_TRUE(cluster.map().arrange(cluster.ranks(kGpu), true, 0).has_collectives);
  for (Introduction& member : cluster.members) {
    for (int g = 0; g < 8; ++g) member.gpus[g].reach = g < 4 ? 0x0f : 0xf0;  // Two bridges.
  }
  const std::vector<Rank> all = cluster.ranks(kGpu);
  EXPECT_EQ(cluster.map().arrange(all, true, 0).nccl, kForAll);
  const Arrangement half = cluster.map().arrange(std::span(all).last(4), true, 5);
  EXPECT_EQ(half.nccl, kUnused);
  EXPECT_EQ(half.crew, (std::map<std::int32_t, std::int32_t>{{4, 4}, {5, 5}, {6, 6}, {7, 7}}));
}

TEST(LinkMapTest, EachPeerGetsTheBestHostLink) {
  Cluster cluster = Cluster().add("server", "a", 1).add("trainer", "a", 1).add("trainer", "b", 1);
  const auto links = [&](bool has_store) {
    const LinkMap map = cluster.map(has_store);
    return std::vector{map.host_link(1, 0), map.host_link(1, 2), map.host_link(0, 2)};
  };
  using enum LinkKind;
  EXPECT_EQ(links(false), (std::vector{kSharedMemory, kNone, kNone}));
  EXPECT_EQ(links(true), (std::vector{kSharedMemory, kStore, kStore}));
  for (Introduction& member : cluster.members) member.has_gloo = true;
  EXPECT_EQ(links(true), (std::vector{kSharedMemory, kGloo, kGloo}));
  cluster.members[1].has_mpi = cluster.members[2].has_mpi = true;
  EXPECT_EQ(links(true), (std::vector{kSharedMemory, kMpi, kStore}));
}

}  // namespace
}  // namespace shardmesh::testing
