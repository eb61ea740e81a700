// Runs every rank's schedule in a slow simulator, on random topologies. That checks what no single
// machine can: that ranks which plan alone agree on every message.

#include "shardmesh/plan/schedule.h"

#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "shardmesh/tests/support/support.h"

namespace shardmesh::testing {
namespace {

constexpr char kUnwritten = -1;

double load(const char* at, DType dtype) {
  float narrow = 0;
  double wide = 0;
  std::memcpy(dtype == DType::kFloat32 ? static_cast<void*>(&narrow) : &wide, at, size_of(dtype));
  return dtype == DType::kFloat32 ? narrow : wide;
}

void store(char* at, DType dtype, double value) {
  const auto narrow = static_cast<float>(value);
  std::memcpy(at, dtype == DType::kFloat32 ? static_cast<const void*>(&narrow) : &value,
              size_of(dtype));
}

/// Holds every device's components. Element i of a source at pending coordinate c is `i + c + 1`.
class Simulator {
 public:
  explicit Simulator(const Plan& plan) : plan_(plan), buffers_(1) {
    for (std::size_t t = 0; t < plan.num_tensors(); ++t) add_components(t);
    for (const Rank& rank : plan.ranks()) {
      schedules_[rank] =
          make_schedule(plan, rank, [&](std::size_t t, SideIndex side, std::int64_t position) {
            const Move& move = plan.move(t);
            EXPECT_EQ((side == kFrom ? move.from : move.to).placement[position].rank, rank);
            return ComponentView{bases_.at({t, side, position}), nullptr};
          });
      scratch_[rank].resize(schedules_[rank].scratch_bytes);
    }
  }

  void run() {
    for (std::int64_t r = 0; r < plan_.rounds().size(); ++r) {
      for (auto& scratch : scratch_) std::fill(scratch.second.begin(), scratch.second.end(), -1);
      for (std::size_t s = 0; s < 4; ++s) run_stage(r, s);
    }
  }

  void expect_right_values(std::size_t t) {
    const Move& move = plan_.move(t);
    const auto operands = static_cast<double>(pending_axes(move.from.layout).size());
    const AxisSet pending = pending_axes(move.to.layout);
    const auto origins = pairs_of(move.mapping ? move.mapping->regions : Regions());
    for (std::int64_t p = 0; p < move.to.placement.size(); ++p) {
      if (pending.index_of(p) != 0) continue;
      Dims indices = global_indices(move.to.layout, move.to_shape(), p);
      for (std::size_t i = 0; i < indices.size(); ++i) {
        if (move.mapping && !origins.contains(indices[i])) {
          ASSERT_EQ(buffers_[bases_.at({t, kTo, p})][i * size_of(move.to.dtype)], kUnwritten);
          continue;
        }
        if (move.mapping) indices[i] = origins.at(indices[i]);
        double sum = 0;
        for (std::int64_t c = 0; c < pending.size(); ++c) {
          const auto& buffer = buffers_[bases_.at({t, kTo, p + pending.offset_of(c)})];
          sum += load(&buffer[i * size_of(move.to.dtype)], move.to.dtype);
        }
        ASSERT_EQ(sum, operands * (static_cast<double>(indices[i]) + (operands + 1) / 2)) << p;
      }
    }
  }

  std::int64_t bytes_between_hosts() const { return bytes_between_hosts_; }

 private:
  static AxisSet pending_axes(const Layout& layout) {
    return {layout.mesh(), layout.partial().axes};
  }

  void add_components(std::size_t t) {
    const Move& move = plan_.move(t);
    for (const SideIndex side : {kFrom, kTo}) {
      const Side& end = side == kFrom ? move.from : move.to;
      for (std::int64_t p = 0; p < end.placement.size(); ++p) {
        hosts_[end.placement[p].rank] = end.placement[p].host;
        bases_[{t, side, p}] = static_cast<std::int32_t>(buffers_.size());
        const Dims indices =
            global_indices(end.layout, side == kFrom ? move.shape : move.to_shape(), p);
        auto& buffer = buffers_.emplace_back(indices.size() * size_of(end.dtype), kUnwritten);
        const std::int64_t coordinate = pending_axes(end.layout).index_of(p);
        for (std::size_t i = 0; side == kFrom && i < indices.size(); ++i) {
          store(&buffer[i * size_of(end.dtype)], end.dtype,
                static_cast<double>(indices[i] + coordinate + 1));
        }
      }
    }
  }

  char* at(const Rank& rank, Address address, std::int64_t bytes) {
    auto& buffer = address.base == kScratchBase ? scratch_[rank] : buffers_[address.base];
    if (address.offset < 0 || address.offset + bytes > std::ssize(buffer)) {
      throw std::out_of_range("an access is outside its buffer");
    }
    return &buffer[address.offset];
  }

  void run_op(const Rank& rank, const BoxOp& op) {
    for (std::int64_t i = 0, count = num_elements(op.extent); i < count; ++i) {
      const auto element = [&](const Operand& operand, DType dtype) {
        Address address = operand.address;
        for (std::int64_t d = std::ssize(op.extent) - 1, rest = i; d >= 0; rest /= op.extent[d--]) {
          address.offset += rest % op.extent[d] * operand.strides[d];
        }
        EXPECT_EQ(address.offset % size_of(dtype), 0);
        return at(rank, address, size_of(dtype));
      };
      double sum = 0;
      for (const Operand& source : op.sources) sum += load(element(source, op.from), op.from);
      for (const Operand& sink : op.destinations) store(element(sink, op.to), op.to, sum);
    }
  }

  void run_stage(std::int64_t r, std::size_t s) {
    std::map<std::pair<Rank, Rank>, std::deque<std::string>> wires;
    for (const auto& [rank, schedule] : schedules_) {
      if (s >= schedule.rounds[r].size()) continue;
      for (const BoxOp& op : schedule.rounds[r][s].ops) run_op(rank, op);
      for (const Message& m : schedule.rounds[r][s].sends) {
        wires[{rank, m.peer}].emplace_back(at(rank, m.address, m.bytes), m.bytes);
        if (hosts_[rank] != hosts_[m.peer]) bytes_between_hosts_ += m.bytes;
      }
    }
    for (const auto& [rank, schedule] : schedules_) {
      if (s >= schedule.rounds[r].size()) continue;
      for (const Message& m : schedule.rounds[r][s].receives) {
        auto& wire = wires[{m.peer, rank}];
        ASSERT_FALSE(wire.empty()) << "a receive has no send";
        ASSERT_EQ(std::ssize(wire.front()), m.bytes);
        wire.front().copy(at(rank, m.address, m.bytes), m.bytes);
        wire.pop_front();
      }
    }
    for (const auto& wire : wires) ASSERT_TRUE(wire.second.empty()) << "a send has no receive";
  }

  const Plan& plan_;
  std::vector<std::vector<char>> buffers_;
  std::map<std::tuple<std::size_t, SideIndex, std::int64_t>, std::int32_t> bases_;
  std::map<Rank, Schedule> schedules_;
  std::map<Rank, std::vector<char>> scratch_;
  std::map<Rank, std::int32_t> hosts_;
  std::int64_t bytes_between_hosts_ = 0;
};

/// Draws moves among 16 devices, grouped at random into ranks and hosts.
class Cluster {
 public:
  explicit Cluster(Random& random)
      : random_(random),
        per_rank_(1 << random.between(0, 2)),
        per_host_(per_rank_ << random.between(0, 3)) {}

  Move move(const Dims& shape, const std::vector<Reduction>& reductions) {
    const Side from = side(shape, reductions);
    Side to = side(shape, reductions);
    if (random_.one_in(2)) {
      to = {to.dtype, random_.layout(from.layout.mesh(), shape, reductions), from.placement};
    }
    return {shape, from, to};
  }

  /// Some elements, between tensors of any two shapes.
  Move mapped_move() {
    const Dims from = random_.factors(12 * random_.between(2, 12));
    const Dims to = random_.factors(12 * random_.between(2, 12));
    const Region region = random_.region(num_elements(from), num_elements(to));
    return {from, side(from, {Reduction::kSum}), side(to, {Reduction::kSum}),
            Mapping{to, {region}}};
  }

 private:
  Side side(const Dims& shape, const std::vector<Reduction>& reductions) {
    const Mesh mesh = Mesh::local(random_.axes(16));
    Dims devices = random_.permutation(16);
    devices.resize(mesh.size());
    if (random_.one_in(2)) std::iota(devices.begin(), devices.end(), 0);
    std::vector<Slot> slots;
    for (const std::int64_t device : devices) {
      const auto i = static_cast<std::int32_t>(device);
      slots.push_back({i / per_host_, {i / per_rank_, DeviceKind::kGpu, 0}, i});
    }
    return {random_.one_in(4) ? DType::kFloat64 : DType::kFloat32,
            random_.layout(mesh, shape, reductions), Placement(slots)};
  }

  Random& random_;
  std::int32_t per_rank_;
  std::int32_t per_host_;
};

Dims draw_shape(Random& random) {
  Dims shape(random.between(0, 3));
  for (std::int64_t& size : shape) size = random.one_in(30) ? 0 : random.between(1, 11);
  return shape;
}

void check(const std::vector<Move>& moves, std::optional<std::int64_t> cap) {
  const Plan plan(moves, {.max_scratch = cap, .native_collectives = false});
  SCOPED_TRACE(plan.summary());
  EXPECT_LE(plan.scratch_bytes(), cap.value_or(kDefaultMaxScratch));
  Simulator simulator(plan);
  simulator.run();
  for (std::size_t t = 0; t < moves.size(); ++t) simulator.expect_right_values(t);
  if (moves.size() == 1) {
    EXPECT_EQ(simulator.bytes_between_hosts(), plan.traffic().bytes_between_hosts);
  }
}

/// The smallest cap that the plan takes, as its error states it.
std::int64_t smallest_cap(const Move& move) {
  const std::string message =
      error_of([&] { const Plan plan({move}, {.max_scratch = 0, .native_collectives = false}); });
  return message.empty() ? 0 : std::stoll(message.substr(message.rfind(' ')));
}

TEST(ScheduleTest, RanksAgreeAndValuesArriveUnderAnyCap) {
  for (int seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Cluster cluster(random);
    std::vector<Move> moves;
    std::int64_t cap = 0;
    for (auto count = random.one_in(4) ? 3 : 1; count > 0; --count) {
      moves.push_back(cluster.move(draw_shape(random), {Reduction::kSum}));
      cap = std::max(cap, smallest_cap(moves.back()));
    }
    if (random.one_in(8)) moves.push_back(moves.front());
    check(moves, random.one_in(2) ? std::optional(cap * random.between(1, 2)) : std::nullopt);
  }
}

TEST(ScheduleTest, RanksAgreeOnRegionsAndWriteNothingElse) {
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Move move = Cluster(random).mapped_move();
    check({move}, random.one_in(2) ? std::optional(smallest_cap(move)) : std::nullopt);
  }
}

TEST(ScheduleTest, TakingOnePiecesIndexForAllIsANativeBroadcast) {
  const Placement placement({{0, {0}}, {0, {1}}, {0, {2}}});
  const auto side = [&](const char* layout) {
    return Side{DType::kFloat32, Layout::parse(layout), placement};
  };
  const auto native = [&](std::int64_t first) {
    const Mapping row{{1, 5}, {Region::run(first, 0, 5)}};
    return Plan({{{3, 5}, side("x=3:[x,_]"), side("x=3:[_,_]"), row}}).native();
  };
  EXPECT_EQ(native(10).value().kind, CollectiveKind::kBroadcast);
  EXPECT_EQ(native(10).value().root, 2);
  EXPECT_FALSE(native(9));
  EXPECT_REFUSED(native(11), "leaves shape (3, 5)");
}

TEST(ScheduleTest, LargePiecesTravelAloneAndInOverlappingRounds) {
  for (int seed = 0; seed < 10 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Dims shape = {random.between(400, 600), random.between(400, 600)};
    check({Cluster(random).move(shape, {Reduction::kSum})}, std::int64_t{2} << 20);
  }
}

TEST(ScheduleTest, EqualMovesOfABatchSharePlanning) {
  Random random(0);
  Cluster cluster(random);
  const Move weight = cluster.move({8, 6}, {});
  const Move bias = cluster.move({6}, {});
  const Plan plan({weight, bias, weight, weight, bias});
  std::vector<std::size_t> planned_as(plan.num_tensors());
  for (std::size_t t = 0; t < planned_as.size(); ++t) planned_as[t] = plan.move_index(t);
  EXPECT_EQ(planned_as, (std::vector<std::size_t>{0, 1, 0, 0, 1}));
}

TEST(ScheduleTest, SmallPiecesForManyPeersArePackedByOneOp) {
  constexpr int kDevices = 64;
  std::vector<Slot> slots(kDevices);
  for (int d = 0; d < kDevices; ++d) slots[d].rank.process = d;
  const auto side = [&](const char* layout) {
    return Side{DType::kFloat32, Layout::parse(layout), Placement(slots)};
  };
  const Move move{{2 * kDevices, 3 * kDevices}, side("x=64:[x,_]"), side("x=64:[_,x]")};
  const Stage stage = make_schedule(Plan({move}), slots[0].rank).rounds.at(0).at(0);
  EXPECT_EQ(stage.sends.size(), kDevices - 1);
  ASSERT_EQ(stage.ops.size(), 2);  // The block that it keeps, and then all the others.
  EXPECT_EQ(stage.ops[1].extent, (Dims{kDevices - 1, 2, 3}));
}

TEST(ScheduleTest, ANativeCollectiveOnStridedComponentsKeepsToTheDefaultCap) {
  const Placement placement({{0, {0, DeviceKind::kGpu}}, {1, {1, DeviceKind::kGpu}}});
  const Mesh mesh = Mesh::local({{"x", 2}});
  const Side whole{DType::kFloat32, Layout::replicated(mesh, 2), placement};
  const Dims shape = {20000, 10000};  // 800 MB.
  const Dims transposed = {1, 20000};
  for (const Layout& from : {Layout({{}, {}}, mesh, {{"x"}}), Layout({{{"x"}}, {}}, mesh)}) {
    const Plan plan({{shape, {DType::kFloat32, from, placement}, whole}});
    const Schedule schedule =
        make_schedule(plan, placement[0].rank, [&](auto, SideIndex side, auto) {
          return ComponentView{1 + side, &transposed};
        });
    EXPECT_LE(schedule.scratch_bytes, kDefaultMaxScratch);
    // An all-reduce stays native, in parts. An all-gather cannot.
    std::int64_t reduced = 0;
    for (const Round& round : schedule.rounds)
      reduced += round[0].collective ? round[0].collective->count : 0;
    EXPECT_EQ(reduced, from.partial().axes.empty() ? 0 : num_elements(shape));
  }
}

TEST(ScheduleTest, ARanksPositionsAscendWhateverItsHostAndDevices) {
  const Rank first{0};
  const Rank second{1};
  const Placement placement({{1, first, 5}, {0, second, 0}, {1, first, 2}, {-1, second, 1}});
  EXPECT_EQ(placement.positions_in(first), (Dims{0, 2}));
  EXPECT_EQ(placement.positions_in(second), (Dims{1}));
  EXPECT_EQ(placement.positions_in(Rank{2}), Dims());
}

TEST(ScheduleTest, EachDeviceReceivesExactlyWhatItLacks) {
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    Random random(seed);
    const Move move = Cluster(random).move(draw_shape(random), {});
    const Traffic traffic = count_traffic(move);
    for (std::int64_t p = 0; p < move.to.placement.size(); ++p) {
      const Dims needed = global_indices(move.to.layout, move.shape, p);
      std::set<std::int64_t> lacking(needed.begin(), needed.end());
      if (const auto own = move.from.placement.find(move.to.placement[p])) {
        for (const auto i : global_indices(move.from.layout, move.shape, *own)) lacking.erase(i);
      }
      EXPECT_EQ(traffic.bytes_received[p], std::ssize(lacking) * size_of(move.wire_dtype()))
          << move.summary() << ", seed " << seed;
    }
  }
}

}  // namespace
}  // namespace shardmesh::testing
