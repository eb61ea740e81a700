#include "shardmesh/sync/desk.h"

#include <gtest/gtest.h>

#include "shardmesh/tests/support/support.h"

namespace shardmesh::sync {
namespace {

using Names = std::vector<std::string>;

constexpr Desk::Caller kPublisher = 1;
constexpr double kTimeout = 10;

/// A publisher of one rank, on a clock that the test sets.
class DeskTest : public ::testing::Test {
 protected:
  std::optional<wire::FromDesk> take(Desk::Caller caller) {
    auto answer = answers_.extract(caller);
    return answer ? std::optional(answer.mapped()) : std::nullopt;
  }
  wire::FromDesk answer(Desk::Caller caller) {
    const std::optional<wire::FromDesk> taken = take(caller);
    EXPECT_TRUE(taken) << "caller " << caller << " still waits";
    return taken.value_or(wire::FromDesk());
  }

  void arrive(std::int64_t version, int wait_for, bool snapshot = false) {
    wire::ToDesk request;
    wire::ToDesk::Arrive& call = *request.mutable_arrive();
    call.set_size(1);
    call.set_version(version);
    call.set_wait_for(wait_for);
    call.set_snapshot(snapshot);
    call.set_timeout(kTimeout);
    call.set_patience(kTimeout);
    desk_.hear(kPublisher, request, now_);
  }
  /// Returns the offer's number.
  std::uint64_t offer(std::int64_t version, int wait_for, bool snapshot = false) {
    arrive(version, wait_for, snapshot);
    const std::uint64_t id = answer(kPublisher).offer();
    step(kPublisher);
    return id;
  }
  void ask(Desk::Caller caller, const std::string& name, int rank = 0, int size = 1) {
    wire::ToDesk request;
    request.mutable_ask()->set_name(name);
    request.mutable_ask()->set_rank(rank);
    request.mutable_ask()->set_size(size);
    desk_.hear(caller, request, now_);
  }
  void step(Desk::Caller caller) {
    wire::ToDesk request;
    request.mutable_step();
    desk_.hear(caller, request, now_);
  }
  /// A lone subscriber gets a lease, plans, and is then reading.
  void begin(Desk::Caller caller, const std::string& name) {
    ask(caller, name);
    EXPECT_NE(answer(caller).offer(), 0);
    step(caller);
    EXPECT_FALSE(answer(caller).has_problem());
  }
  bool finish(Desk::Caller caller) {
    step(caller);
    return !answer(caller).has_problem();
  }
  void wait(double seconds) { desk_.advance(now_ += seconds); }
  void lose(Desk::Caller caller) { desk_.hang_up(caller, now_); }

  void expect_report(const Names& delivered, const Names& failed) {
    const wire::FromDesk report = answer(kPublisher);
    EXPECT_FALSE(report.has_problem());
    EXPECT_EQ(Names(report.delivered().begin(), report.delivered().end()), delivered);
    EXPECT_EQ(Names(report.failed().begin(), report.failed().end()), failed);
  }

 private:
  double now_ = 0;
  std::map<Desk::Caller, wire::FromDesk> answers_;
  Desk desk_{1, 100, [this](Desk::Caller caller, const wire::FromDesk& answer) {
               EXPECT_TRUE(answers_.emplace(caller, answer).second) << "answered twice";
             }};
};

TEST(DeskOrderTest, RankZeroWhichMayThenEndIsAnsweredLast) {
  std::vector<Desk::Caller> heard;
  Desk desk(3, 100, [&](Desk::Caller caller, const wire::FromDesk&) { heard.push_back(caller); });
  wire::ToDesk request;
  for (const int rank : {0, 1, 2}) {
    request.mutable_arrive()->set_rank(rank);
    request.mutable_arrive()->set_size(3);
    request.mutable_arrive()->set_patience(kTimeout);
    desk.hear(rank, request, 0);
  }
  request.mutable_step();
  for (const int rank : {0, 1, 2}) desk.hear(rank, request, 0);
  EXPECT_EQ(heard, (std::vector<Desk::Caller>{2, 1, 0, 2, 1, 0}));
}

TEST_F(DeskTest, WaitsForThoseThatHaveBegunAndLetsNoMoreIn) {
  offer(1, 1);
  begin(2, "quick");
  begin(3, "slow");
  EXPECT_TRUE(finish(2));
  ask(4, "late");
  EXPECT_FALSE(take(4));
  EXPECT_FALSE(take(kPublisher));
  EXPECT_TRUE(finish(3));
  expect_report({"quick", "slow"}, {});
  offer(2, 1);
  EXPECT_EQ(answer(4).version(), 2);
}

TEST_F(DeskTest, AReaderThatOutstaysTheTimeoutIsNeverConfirmed) {
  offer(1, 1);
  begin(2, "frozen");
  wait(kTimeout - 0.01);
  EXPECT_FALSE(take(kPublisher));
  wait(0.02);
  expect_report({}, {"frozen"});
  EXPECT_FALSE(finish(2));
}

TEST_F(DeskTest, ALostRankFailsItsFellowsAndNobodyElse) {
  offer(1, 1);
  ask(2, "pair", 0, 2);
  EXPECT_FALSE(take(2));
  ask(3, "pair", 1, 2);
  EXPECT_EQ(answer(2).offer(), answer(3).offer());
  begin(4, "lone");
  step(2);
  lose(3);
  EXPECT_EQ(answer(2).problem().text(), "rank 1 of the subscriber has ended, or given up");
  EXPECT_TRUE(finish(4));
  expect_report({"lone"}, {"pair"});
}

TEST_F(DeskTest, ARestartedSubscriberCountsOnce) {
  offer(1, 2);
  begin(2, "server");
  lose(2);
  for (const Desk::Caller caller : {3, 4}) {
    begin(caller, "server");
    EXPECT_TRUE(finish(caller));
  }
  EXPECT_FALSE(take(kPublisher));
  wait(kTimeout);
  expect_report({"server"}, {});
}

TEST_F(DeskTest, AtMostTwoSnapshotsAreHeld) {
  offer(1, 0, /*snapshot=*/true);
  expect_report({}, {});
  begin(2, "frozen");
  const std::uint64_t second = offer(2, 0, /*snapshot=*/true);
  expect_report({}, {});
  begin(3, "slow");

  arrive(3, 0, /*snapshot=*/true);
  EXPECT_FALSE(take(kPublisher));
  wait(kTimeout);
  EXPECT_EQ(answer(kPublisher).keep(), second);
  EXPECT_FALSE(finish(2));
  EXPECT_TRUE(finish(3));
}

TEST_F(DeskTest, ALostPublisherEndsEveryLease) {
  offer(1, 1);
  begin(2, "server");
  lose(kPublisher);
  EXPECT_FALSE(finish(2));
  ask(3, "late");
  EXPECT_FALSE(take(3));
}

}  // namespace
}  // namespace shardmesh::sync
