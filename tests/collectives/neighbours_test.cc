// Neighbours as threads of one process, where the sanitizers can watch them.

#include "shardmesh/collectives/direct/neighbours.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <future>
#include <numeric>

#include "shardmesh/collectives/direct/flow.h"
#include "shardmesh/collectives/direct/locality.h"
#include "shardmesh/collectives/health/watchdog.h"

namespace shardmesh::direct {
namespace {

constexpr std::uint64_t kSecret = 0x5ec2e7;

class NeighboursTest : public ::testing::Test {
 protected:
  NeighboursTest() {
    std::vector<Introduction> members;
    for (Socket& listener : listeners_)
      members.push_back({.locality = find_locality(true, listener)});
    map_ = LinkMap(topology(0), members, /*has_store=*/false);
  }

  static Topology topology(std::int32_t self) { return {{{"worker", 0}, {"worker", 1}}, self}; }

  void on_one(std::int32_t self, const std::function<void(Neighbours&, std::int32_t)>& work,
              std::uint64_t secret = kSecret, double timeout = 60) {
    Monitor monitor(topology(self), timeout, timeout, false);
    const Watchdog watchdog(monitor, nullptr, secret);
    Standing& standing = monitor.standing("", {0, 1});
    standing.log_call(std::make_shared<Operation>(Operation{0, {0, 1}, "a call"}), true);
    Doorway doorway(map_, self, std::move(listeners_[self]), secret);
    Neighbours neighbours(standing, doorway, 1);
    neighbours.open(std::array{1 - self});
    work(neighbours, self);
  }

  void on_both(const std::function<void(Neighbours&, std::int32_t)>& work) {
    std::future<void> other = std::async(std::launch::async, [&] { on_one(1, work); });
    on_one(0, work);
    other.get();
  }

  std::array<Socket, 2> listeners_;
  LinkMap map_;
};

TEST_F(NeighboursTest, AProcessOfAnotherSessionIsNotTakenForANeighbour) {
  const auto nothing = [](Neighbours&, std::int32_t) {};
  on_one(1, nothing, kSecret + 1);
  EXPECT_THROW(on_one(0, nothing, kSecret, 0.2), Timeout);
}

TEST_F(NeighboursTest, MessagesOfAnySizePassBothWaysAtOnce) {
  on_both([](Neighbours& neighbours, std::int32_t self) {
    for (const std::int64_t size : {1, 63, 1 << 20, (5 << 20) + 1, 0, (1 << 20) - 1}) {
      std::vector<std::uint8_t> sent(size);
      std::vector<std::uint8_t> expected(size);
      std::vector<std::uint8_t> received(size);
      for (std::int64_t i = 0; i < size; ++i) {
        sent[i] = i % 251 + self;
        expected[i] = i % 251 + 1 - self;
      }
      const Wire out{1 - self, sent.data(), size};
      const Wire in{1 - self, received.data(), size};
      neighbours.exchange({&out, 1}, {&in, 1});
      EXPECT_TRUE(received == expected) << size;
    }
  });
}

TEST_F(NeighboursTest, RanksInDifferentCallsAreToldSo) {
  on_both([](Neighbours& neighbours, std::int32_t self) {
    const std::array peers = {1 - self};
    EXPECT_THROW(neighbours.greet(self, peers), Disagreement);
  });
}

TEST_F(NeighboursTest, AnAllReduceFlowsInPlaceAndThroughTheRing) {
  constexpr std::int64_t kSize = 1'500'001;
  const Placement placement({{0, {0}}, {0, {1}}});
  const Mesh mesh = Mesh::local({{"x", 2}});
  const Plan plan({{{kSize},
                    {DType::kInt32, Layout({Split{}}, mesh, {{"x"}}), placement},
                    {DType::kInt32, Layout::replicated(mesh, 1), placement}}},
                  {.native_collectives = false});
  on_both([&](Neighbours& neighbours, std::int32_t self) {
    for (const bool in_place : {true, false}) {
      if (!in_place) neighbours[1 - self].out.state().reads_in_place = false;
      std::vector<std::int32_t> operand(kSize);
      std::vector<std::int32_t> result(kSize);
      std::iota(operand.begin(), operand.end(), self);
      const std::array<void*, 3> bases = {nullptr, operand.data(), result.data()};
      Schedule schedule = make_schedule(plan, {self}, {}, {[](const Rank&) { return true; }});
      EXPECT_EQ(schedule.scratch_bytes, 0);
      for (Stage& stage : schedule.rounds.at(0)) {
        Flow(stage.offers, stage.intakes, largest_record(1)).run(neighbours, bases, [] {});
      }
      std::int32_t i = 0;
      EXPECT_TRUE(
          std::ranges::all_of(result, [&](std::int32_t sum) { return sum == 2 * i++ + 1; }));
    }
  });
}

}  // namespace
}  // namespace shardmesh::direct
