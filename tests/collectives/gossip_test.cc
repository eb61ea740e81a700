#include "shardmesh/collectives/health/gossip.h"

#include <gtest/gtest.h>

#include <numeric>

#include "shardmesh/core/contains.h"
#include "shardmesh/tests/support/gossip_simulation.h"

namespace shardmesh::testing {
namespace {

using ProcessList = std::vector<std::int32_t>;

void expect_survivors_lost(GossipSimulation& job, const ProcessList& expected) {
  for (GossipSimulation::Process& process : job.all) {
    std::ranges::sort(process.lost);
    if (!process.stopped) {
      ASSERT_EQ(process.lost, expected);
    }
  }
}

TEST(GossipTest, InAJobOfAnySizeAllLoseTheOneThatStoppedAndNoSooner) {
  for (std::int32_t size = 2; size <= 70; ++size) {
    for (const std::int32_t victim : {0, size / 3, size - 1}) {
      GossipSimulation job(size, /*liveness=*/1, size);
      job.run(0.2);
      job.all[victim].stopped = true;
      job.run(0.85);
      expect_survivors_lost(job, {});
      job.run(0.5);
      expect_survivors_lost(job, {victim});
    }
  }
}

TEST(GossipTest, ContactsAreFewAliveAndMutual) {
  GossipSimulation job(301, /*liveness=*/1);
  for (const std::int32_t victim : {0, 7, 8, 300}) job.all[victim].stopped = true;
  job.run(3);
  for (std::int32_t p = 0; p < 301; ++p) {
    if (job.all[p].stopped) continue;
    EXPECT_LE(job.all[p].gossip.contacts().size(), 6U);
    for (const std::int32_t contact : job.all[p].gossip.contacts()) {
      EXPECT_FALSE(job.all[contact].stopped);
      EXPECT_TRUE(contains(job.all[contact].gossip.contacts(), p));
    }
  }
}

TEST(GossipTest, AJobHearsAtOnceThatAnotherOfItsSizeHasDiedWhole) {
  for (const std::int32_t first : {0, 200}) {
    GossipSimulation job(400, /*liveness=*/1);
    job.run(0.2);
    ProcessList victims(200);
    std::iota(victims.begin(), victims.end(), first);
    for (const std::int32_t victim : victims) job.all[victim].stopped = true;
    job.run(1.6);
    expect_survivors_lost(job, victims);
  }
}

TEST(GossipTest, AFewSurvivorsStayInTouchWhenMostOfTheJobStopsAtOnce) {
  GossipSimulation job(128, /*liveness=*/1);
  job.run(0.2);
  ProcessList victims;
  for (std::int32_t p = 0; p < 128; ++p) {
    job.all[p].stopped = p < 40 || p >= 48;
    if (job.all[p].stopped) victims.push_back(p);
  }
  job.all[40].gossip.announce(1, {}, job.now());
  job.run(0.5);
  EXPECT_EQ(job.all[47].broken.size(), 1U);
  job.run(20);
  expect_survivors_lost(job, victims);
}

TEST(GossipTest, APauseIsSuspectedEverywhereAndThenForgotten) {
  GossipSimulation job(200, /*liveness=*/10);
  job.run(1);
  job.all[77].stopped = true;
  job.run(job.all[0].gossip.time_to_suspect());
  for (const auto& process : job.all) EXPECT_EQ(process.gossip.is_suspect(77), !process.stopped);
  job.all[77].stopped = false;
  job.run(2 * job.all[0].gossip.time_to_suspect());
  for (const auto& process : job.all) EXPECT_TRUE(process.gossip.suspects().empty());
  expect_survivors_lost(job, {});
}

TEST(GossipTest, OneThatWakesAfterItWasLostHearsSoAndLosesNobodyElse) {
  GossipSimulation job(40, /*liveness=*/1);
  job.run(0.2);
  job.all[9].stopped = true;
  job.run(5);
  job.all[9].stopped = false;
  job.run(5);
  expect_survivors_lost(job, {9});
}

TEST(GossipTest, ABrokenCommunicatorIsHeardOfOnceAndThenLeavesTheStatus) {
  GossipSimulation job(100, /*liveness=*/1);
  job.run(1);
  const std::size_t idle_bytes = job.all[50].posted.ByteSizeLong();
  job.all[3].gossip.announce(42, {Failure::Kind::kOther, std::string(200, 'x')}, job.now());
  job.run(0.5);
  EXPECT_GT(job.all[50].posted.ByteSizeLong(), idle_bytes + 200);
  job.run(4);
  EXPECT_EQ(job.all[50].posted.ByteSizeLong(), idle_bytes);
  for (const auto& process : job.all) EXPECT_EQ(process.broken, std::vector<std::uint64_t>{42});
}

}  // namespace
}  // namespace shardmesh::testing
