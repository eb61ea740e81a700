#include "shardmesh/collectives/nccl/roster.h"

#include <gtest/gtest.h>

#include <array>

#include "shardmesh/core/hash.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::testing {
namespace {

using nccl::Roster;

TEST(RosterTest, MembersAlwaysUseTheSameCommunicatorAndKeepFew) {
  struct Process {
    Roster roster;
    std::map<Roster::Group, int> open;  // With the call that made it.
  };
  std::array<Process, 6> processes;
  Random random(0);
  int reused_guests = 0;
  for (int call = 0; call < 5000; ++call) {
    const Dims order = random.permutation(6);
    const Dims members(order.begin(), order.begin() + random.between(2, 3));
    const Roster::Group group = Hasher().add_all(members).value();
    std::vector<Roster::Ballot> ballots;
    for (const std::int64_t p : members) {
      if (const auto ballot = processes[p].roster.ballot(group)) ballots.push_back(*ballot);
    }
    ASSERT_TRUE(ballots.empty() || ballots.size() == members.size()) << "only some would vote";
    const Roster::Outcome outcome = Roster::count(ballots);
    reused_guests += !ballots.empty() && outcome == Roster::Outcome::kReuse ? 1 : 0;
    for (const std::int64_t p : members) {
      Process& process = processes[p];
      if (!ballots.empty()) {
        for (const auto& closed : process.roster.follow(group, outcome)) {
          ASSERT_EQ(process.open.erase(closed), 1U);
        }
        if (outcome != Roster::Outcome::kReuse) {
          ASSERT_TRUE(process.open.emplace(group, call).second);
        }
      }
      ASSERT_EQ(process.open.at(group), processes[members[0]].open.at(group));
      ASSERT_LE(process.open.size(), Roster::kMostResidents + Roster::kMostGuests);
    }
  }
  EXPECT_GT(reused_guests, 0);
}

}  // namespace
}  // namespace shardmesh::testing
