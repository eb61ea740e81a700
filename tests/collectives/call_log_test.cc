#include "shardmesh/collectives/health/call_log.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "shardmesh/collectives/status.pb.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::testing {
namespace {

class Members {
 public:
  explicit Members(std::int32_t size) : posted_(size) {
    std::vector<std::int32_t> all(size);
    std::iota(all.begin(), all.end(), 0);
    for (const std::int32_t p : all) logs.emplace_back(all, p);
  }

  void call(std::size_t member, std::uint64_t what) {
    logs[member].add(std::make_shared<Operation>(Operation{what, {}, std::to_string(what)}));
  }

  void round(std::size_t member) {
    for (const std::int32_t p : logs[member].partners()) logs[member].read(p, posted_[p]);
    posted_[member].Clear();
    logs[member].write(posted_[member]);
  }

  void rounds(int count) {
    for (std::size_t r = 0; r < count * logs.size(); ++r) round(r % logs.size());
  }

  std::vector<CallLog> logs;

 private:
  std::vector<proto::Log> posted_;
};

TEST(CallLogTest, PartnersAreFewAndMutual) {
  const Members members(700);
  for (std::int32_t p = 0; p < 700; ++p) {
    EXPECT_LE(members.logs[p].partners().size(), 15U);
    for (const std::int32_t partner : members.logs[p].partners()) {
      EXPECT_TRUE(contains(members.logs[partner].partners(), p));
    }
  }
}

TEST(CallLogTest, ACallIsAgreedOnlyWhenEveryMemberHasMadeIt) {
  for (const std::int32_t size : {2, 8, 9, 100}) {
    Members members(size);
    Random random(size);
    const auto least = [&] { return std::ranges::min(members.logs, {}, &CallLog::count).count(); };
    for (int step = 0; step < 60 * size; ++step) {
      const std::size_t member = random.between(0, size - 1);
      if (step % 4 == 0) members.call(member, members.logs[member].count() % 3);
      members.round(member);
      if (step % size == 0) {
        ASSERT_LE(std::ranges::max(members.logs, {}, &CallLog::agreed).agreed(), least());
      }
    }
    members.rounds(8);
    EXPECT_GT(least(), 0U);
    for (const CallLog& log : members.logs) {
      EXPECT_EQ(log.agreed(), least());
      EXPECT_FALSE(log.dispute());
    }
  }
}

TEST(CallLogTest, ALeafThatDiffersStopsAgreementEverywhereAndItsParentHasBothSides) {
  Members members(100);
  for (std::size_t m = 0; m < 100; ++m) {
    for (const std::uint64_t what : {1, m == 90 ? 7 : 2, 3}) members.call(m, what);
  }
  members.rounds(8);
  for (const CallLog& log : members.logs) EXPECT_EQ(log.agreed(), 1U);
  const CallLog::Dispute dispute = members.logs[10].dispute().value_or(CallLog::Dispute{});
  ASSERT_EQ(dispute.partner, 90);
  EXPECT_EQ(dispute.number, 2U);
  EXPECT_EQ(dispute.mine->description, "2");
  EXPECT_EQ(dispute.theirs, "7");
  EXPECT_NE(members.logs[90].fingerprint(), members.logs[10].fingerprint());
}

TEST(CallLogTest, ConfirmedCallsLeaveNothingToPost) {
  Members members(3);
  for (int call = 0; call < 1000; ++call) members.call(0, call);
  EXPECT_EQ(members.logs[0].awaited_from(1)->operation->description, "0");
  members.logs[0].confirm();
  proto::Log posted;
  members.logs[0].write(posted);
  EXPECT_EQ(posted.agreed(), 1000U);
  EXPECT_EQ(posted.calls_size(), 0);
  EXPECT_EQ(members.logs[0].awaited_from(1), nullptr);
}

}  // namespace
}  // namespace shardmesh::testing
