#include "shardmesh/plan/routes.h"

#include <algorithm>
#include <utility>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/reserve.h"
#include "shardmesh/plan/router.h"

namespace shardmesh {
namespace {

Port local(const Member& member) { return {member.position, {}}; }
Port message(const Member& peer) { return {Port::kMessage, peer.slot.rank}; }

}  // namespace

/// Turns the router's answers into the tasks of one rank.
class Routes::Builder {
 public:
  Builder(const Move& move, const Rank& rank, Routes& routes)
      : move_(move),
        router_(move),
        routes_(routes),
        positions_{move.from.placement.positions_in(rank), move.to.placement.positions_in(rank)} {
    if (!positions_[kFrom].empty()) self_ = move.from.placement[positions_[kFrom][0]];
    if (!positions_[kTo].empty()) self_ = move.to.placement[positions_[kTo][0]];
    // A rank that is the whole destination finds every cell from that side.
    if (std::ssize(positions_[kTo]) == move.to.placement.num_present()) positions_[kFrom].clear();
    const auto is_whole = [&](SideIndex side, const Placement& placement) {
      const auto whole = [](const Partition& dim) { return dim.num_segments() == 1; };
      return placement.most_positions_per_rank() == 1 &&
             std::ranges::all_of(router_.tilings()[side].dims, whole);
    };
    routes.plain_ = router_.plain();
    routes.one_piece_per_peer_ = router_.plain() && router_.is_one_to_one() &&
                                 is_whole(kFrom, move.from.placement) &&
                                 is_whole(kTo, move.to.placement);
    if (router_.num_operands() > 1) {
      routes.first_dtype_ = move.from.dtype;
      routes.later_dtype_ = move.to.dtype;
    }
  }

  void build() {
    const auto route = [&](const Cell& cell) {
      cell_ = &cell;
      box_added_ = false;
      if (move_.fills()) return fill_constant();
      const Members needers = router_.needers(cell);
      if (router_.num_operands() == 1) {
        copy(needers);
      } else if (!needers.empty()) {
        reduce(needers);
      }
      fill();
    };
    const VisitCell visit = router_.is_one_to_one() && !move_.fills()
                                ? VisitCell([&](const Cell& cell) { pass(cell); })
                                : route;
    for_each_cell(move_, router_.tilings(), positions_, visit, [&](std::int64_t cells) {
      reserve_to_fill(routes_.tasks_, cells);
      reserve_to_fill(routes_.boxes_, 2 * cells * routes_.ranks_[kFrom]);
      reserve_to_fill(routes_.ports_, 2 * cells);
    });
  }

 private:
  bool is_mine(const Member& member) const { return member.slot.rank == self_.rank; }
  Range whole() const { return {0, cell_->num_elements()}; }

  /// Tasks are many, so they keep their indices in 32 bits.
  static std::uint32_t narrow(std::size_t index) {
    if (index > UINT32_MAX)
      fail<OutOfMemory>(
          "the plan has billions of pieces on one rank; use coarser layouts or views");
    return static_cast<std::uint32_t>(index);
  }

  std::uint32_t add_box(const Box& box) {
    Dims& words = routes_.boxes_;
    const std::size_t first = words.size();
    const auto append = [&](std::span<const std::int64_t> values) {
      for (const std::int64_t value : values) words.push_back(value);
    };
    if (!routes_.plain_) words.push_back(std::ssize(box.extent));
    append(box.extent);
    append(box.origin[kFrom]);
    if (!routes_.plain_) {
      append(box.origin[kTo]);
      append(box.steps);
    }
    return narrow(first);
  }

  /// Makes a task of `sources_` and `sinks_`, unless it would write nothing.
  void emit(Range part, int stage, bool fills = false) {
    if (!sinks_.empty() && !part.empty()) {
      if (!std::exchange(box_added_, true)) box_ = add_box(cell_->box);
      std::vector<Port>& ports = routes_.ports_;
      routes_.tasks_.push_back({part, box_, narrow(ports.size()), static_cast<int>(sources_.size()),
                                static_cast<int>(sinks_.size()), stage, fills});
      for (const Port& port : sources_) ports.push_back(port);
      for (const Port& port : sinks_) ports.push_back(port);
    }
    sources_.clear();
    sinks_.clear();
  }

  /// Routes a cell of a one-to-one Move. An all-to-all has two of these for every device.
  void pass(const Cell& cell) {
    const std::int64_t holder = router_.first_position(kFrom, cell);
    const std::int64_t needer = router_.first_position(kTo, cell);
    const Slot& from = move_.from.placement[holder];
    const Slot& to = move_.to.placement[needer];
    if (!from.present() || !to.present()) return;
    const auto port = [&](const Slot& slot, std::int64_t position) {
      return slot.rank == self_.rank ? Port{static_cast<std::int32_t>(position), {}}
                                     : Port{Port::kMessage, slot.rank};
    };
    const Port source = port(from, holder);
    routes_.tasks_.push_back({{0, cell.num_elements()},
                              add_box(cell.box),
                              narrow(routes_.ports_.size()),
                              1,
                              1,
                              source.is_message() ? 1 : 0});
    routes_.ports_.push_back(source);
    routes_.ports_.push_back(port(to, needer));
    routes_.num_messages_[kFrom] += source.is_message() ? 1 : 0;
    routes_.num_messages_[kTo] += routes_.ports_.back().is_message() ? 1 : 0;
  }

  /// Calls `send(origin, peer)` for each other rank that gets the cell straight from this one.
  template <class Send>
  void for_each_customer(const Holders& holders, Members needers, Send send) const {
    for_each_rank(needers, [&](Members peer) {
      if (is_mine(peer[0])) return;
      const Feed feed = router_.feed(*cell_, holders, needers, peer[0]);
      if (is_mine(*feed.origin) && (feed.entry == nullptr || feed.entry == peer.data())) {
        send(*feed.origin, peer[0]);
      }
    });
  }

  /// Takes in a part that other ranks hold, whose holders act in `stage`.
  void receive(const Holders& holders, Members needers, Members mine, Range part, int stage) {
    const Feed feed = router_.feed(*cell_, holders, needers, mine[0]);
    const bool relayed = feed.entry != nullptr && !is_mine(*feed.entry);
    sources_.push_back(message(relayed ? *feed.entry : *feed.origin));
    for (const Member& needer : mine) sinks_.push_back(local(needer));
    if (feed.entry != nullptr && !relayed) {
      for_each_rank(on_host(needers, self_), [&](Members peer) {
        if (!is_mine(peer[0])) sinks_.push_back(message(peer[0]));
      });
    }
    emit(part, stage + (relayed ? 2 : 1));
  }

  /// The holder that serves the needers on its rank that have no copy of their own. Within one
  /// memory, taking turns would only read more. So it is one that is read anyway, or else the
  /// replica in line with the needers, which is likely to give them the cells nearby too.
  const Member& lender(Members holders, Members needers) const {
    if (holders.size() == 1) return holders[0];
    auto found = std::ranges::find_if(
        holders, [&](const Member& holder) { return !on_device(needers, holder.slot).empty(); });
    if (found != holders.end()) return *found;
    const AxisSet& replicas = router_.tilings()[kFrom].replicas;
    found = std::ranges::find_if(holders, [&](const Member& holder) {
      return replicas.index_of(holder.position) == replicas.index_of(needers[0].position);
    });
    return found != holders.end() ? *found : holders[0];
  }

  void copy(Members needers) {
    const Holders& holders = router_.holders(*cell_, 0);
    const Members mine = on_rank(needers, self_);
    const Members here = on_rank(holders.members, self_);
    if (here.empty()) {
      if (!mine.empty()) receive(holders, needers, mine, whole(), 0);
      return;
    }
    // One task for each local holder, so that it is read once however many it serves.
    served_.clear();
    const Member* shared = mine.empty() ? nullptr : &lender(here, mine);
    for (const Member& needer : mine) {
      const Members own = on_device(here, needer.slot);
      served_.emplace_back(own.empty() ? shared : own.data(), local(needer));
    }
    for_each_customer(holders, needers, [&](const Member& origin, const Member& peer) {
      served_.emplace_back(&origin, message(peer));
    });
    const auto by_origin = [](const auto& a, const auto& b) { return a.first < b.first; };
    if (!std::is_sorted(served_.begin(), served_.end(), by_origin)) {
      std::stable_sort(served_.begin(), served_.end(), by_origin);
    }
    for (std::size_t i = 0; i < served_.size(); ++i) {
      sinks_.push_back(served_[i].second);
      if (i + 1 == served_.size() || served_[i + 1].first != served_[i].first) {
        sources_.push_back(local(*served_[i].first));
        emit(whole(), 0);
      }
    }
  }

  // The needers share the cell out: each rank reduces a slice, then sends it to the others.
  void reduce(Members needers) {
    send_operands(needers);
    const Members mine = on_rank(needers, self_);
    if (mine.empty()) return;
    for_each_rank(needers, [&](Members owners) {
      const Range part = Router::slice(*cell_, needers, owners);
      if (part.empty()) return;
      owner_.members.assign(1, owners[0]);
      if (is_mine(owners[0])) {
        reduce_slice(needers, mine, part);
      } else {
        receive(owner_, needers, mine, part, 1);
      }
    });
  }

  void send_operands(Members needers) {
    for (std::int64_t operand = 0; operand < router_.num_operands(); ++operand) {
      const Holders& holders = router_.holders(*cell_, operand);
      if (on_rank(holders.members, self_).empty()) continue;
      for_each_rank(needers, [&](Members owners) {
        const Member& origin = router_.nearest(holders, needers, owners[0]);
        if (is_mine(owners[0]) || !is_mine(origin)) return;
        sources_.push_back(local(origin));
        sinks_.push_back(message(owners[0]));
        emit(Router::slice(*cell_, needers, owners), 0);
      });
    }
  }

  void reduce_slice(Members needers, Members mine, Range part) {
    for (std::int64_t operand = 0; operand < router_.num_operands(); ++operand) {
      const Member& origin = router_.nearest(router_.holders(*cell_, operand), needers, mine[0]);
      sources_.push_back(is_mine(origin) ? local(origin) : message(origin));
    }
    for (const Member& needer : mine) sinks_.push_back(local(needer));
    for_each_customer(owner_, needers,
                      [&](const Member&, const Member& peer) { sinks_.push_back(message(peer)); });
    const auto is_message = [](const Port& port) { return port.is_message(); };
    const bool talks = std::any_of(sources_.begin(), sources_.end(), is_message) ||
                       std::any_of(sinks_.begin(), sinks_.end(), is_message);
    emit(part, talks ? 1 : 0);
  }

  void fill() {
    if (router_.tilings()[kTo].pending.size() == 1) return;
    for (const std::int64_t position : positions_[kTo]) {
      if (router_.gets_identity(*cell_, position)) {
        sinks_.push_back({static_cast<std::int32_t>(position), {}});
      }
    }
    emit(whole(), 0);
  }

  // All the pending axes are carried, so the first of their coordinates is the one to hold the
  // value.
  void fill_constant() {
    for (const std::int64_t position : positions_[kTo]) {
      if (router_.covers(*cell_, position))
        sinks_.push_back({static_cast<std::int32_t>(position), {}});
    }
    emit(whole(), 0,
         cell_->carried == 0 || !enters_with_identity(move_.to.layout.partial().reduction));
  }

  const Move& move_;
  Router router_;
  Routes& routes_;
  Positions positions_;
  Slot self_;

  const Cell* cell_ = nullptr;
  bool box_added_ = false;
  std::uint32_t box_ = 0;
  std::vector<Port> sources_;
  std::vector<Port> sinks_;
  std::vector<std::pair<const Member*, Port>> served_;
  Holders owner_;
};

Routes::Routes(const Move& move, const Rank& rank)
    : ranks_{move.shape.size(), move.to_shape().size()},
      first_dtype_(move.wire_dtype()),
      later_dtype_(move.wire_dtype()) {
  Builder(move, rank, *this).build();
}

}  // namespace shardmesh
