#include "shardmesh/collectives/direct/flow.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "shardmesh/collectives/direct/in_place.h"
#include "shardmesh/collectives/direct/neighbours.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/cpu/cpu_backend.h"
#include "shardmesh/runtime/cpu/thread_pool.h"

// NOLINTBEGIN(performance-no-int-to-ptr): a chunk's operand starts before its memory does.
namespace shardmesh::direct {
namespace {

/// Below these, the system call and pinning the pages cost more than a second copy.
constexpr std::int64_t kLargeBytes = std::int64_t{128} << 10;
constexpr std::int64_t kLongRunBytes = 4096;
/// What one thread reads in place at a time, which stays in its cache if it is then reduced.
constexpr std::int64_t kReadBytes = std::int64_t{256} << 10;
/// What is read in place between two looks at the job's health.
constexpr std::int64_t kMostReadBytes = std::int64_t{64} << 20;
constexpr std::int32_t kInRing = -1;

/// A large piece's header: whether it is read in place, then each view's address and strides.
std::int64_t header_bytes(std::size_t views, std::size_t rank) {
  return static_cast<std::int64_t>(sizeof(std::int64_t) * (1 + views * (1 + rank)));
}

std::int64_t address_of(const void* pointer) { return reinterpret_cast<std::intptr_t>(pointer); }

/// Where a dense box would start if its element `first` were at `data`.
void* box_start(const char* data, std::int64_t first, std::int64_t element_bytes) {
  return reinterpret_cast<void*>(address_of(data) - first * element_bytes);
}

std::unique_ptr<Program> compile(const std::vector<BoxOp>& ops, Range part,
                                 std::int64_t whole_bytes) {
  std::vector<BoxOp> parts;
  for (const BoxOp& op : ops) append_part(op, part, parts);
  return compile_part(std::move(parts), whole_bytes);
}

}  // namespace

Flow::Flow(std::vector<Offer> offers, std::vector<Intake> intakes, std::int64_t largest_record) {
  std::map<std::int32_t, std::size_t> lane_of;
  const auto lane = [&](std::int32_t peer) {
    const auto [entry, added] = lane_of.try_emplace(peer, lanes_.size());
    if (added) lanes_.push_back({peer});
    return entry->second;
  };
  for (Offer& offer : offers) {
    lanes_[lane(offer.peer)].offers.push_back(offers_.size());
    Outgoing& out = offers_.emplace_back();
    out.part = offer.part;
    out.element_bytes = size_of(offer.wire);
    out.suits_reading = offer.dtype == offer.wire;
    for (Operand& view : offer.views) {
      out.suits_reading &= run_bytes(offer.extent, view.strides, offer.dtype) >= kLongRunBytes;
      out.ops.push_back({offer.extent,
                         {std::move(view)},
                         {dense_operand({kInRing, 0}, offer.extent, offer.wire)},
                         offer.dtype,
                         offer.wire});
      bytes_sent_ += out.part.size() * out.element_bytes;
    }
    prepare(out, offer.operands, largest_record);
  }
  for (const Intake& intake : intakes) {
    bytes_written_ +=
        intake.part.size() * size_of(intake.op.to) * std::ssize(intake.op.destinations);
  }
  for (Intake& intake : intakes) {
    std::map<std::size_t, std::vector<std::size_t>> by_lane;
    for (std::size_t s = 0; s < intake.peers.size(); ++s) {
      if (intake.peers[s] == Intake::kLocal) continue;
      by_lane[lane(intake.peers[s])].push_back(s);
      intake.op.sources[s].address = {kInRing, 0};
    }
    Incoming& in = intakes_.emplace_back();
    for (auto& [index, sources] : by_lane) {
      lanes_[index].intakes.push_back(intakes_.size() - 1);
      in.feeds.push_back({index, std::move(sources)});
    }
    in.part = intake.part;
    in.element_bytes = size_of(intake.op.from);
    in.ops.push_back(std::move(intake.op));
    prepare(in, std::ssize(intake.peers), largest_record);
  }
}

// Both ends of an offer work out the same chunks and headers.
void Flow::prepare(Piece& piece, std::int64_t operands, std::int64_t largest_record) const {
  for (BoxOp& op : piece.ops) {
    op.for_each_operand([&](Operand& operand) {
      piece.bases.push_back(
          std::exchange(operand.address.base, static_cast<std::int32_t>(piece.bases.size())));
    });
  }
  piece.chunk = std::max<std::int64_t>(largest_record / (operands * piece.element_bytes), 1);
  piece.is_large = piece.part.size() * piece.element_bytes >= kLargeBytes &&
                   header_bytes(operands, piece.ops[0].extent.size()) <= largest_record;
  if (piece.part.size() <= piece.chunk)
    piece.whole = compile(piece.ops, piece.part, bytes_written_);
}

std::int64_t Flow::num_customers() const {
  return std::ranges::count_if(lanes_, [](const Lane& lane) { return !lane.offers.empty(); });
}

/// Each lane's offers go out by themselves. An intake goes on once it is the next of all its lanes.
/// All ranks list their pieces in one order, so the earliest unfinished one can always go on.
class Flow::Run {
 public:
  Run(const Flow& flow, Neighbours& neighbours, std::span<void* const> bases)
      : flow_(flow), standing_(neighbours.standing()), bases_(bases), left_(flow.size()) {
    states_.reserve(flow.lanes_.size());
    for (const Lane& lane : flow.lanes_) states_.push_back({&lane, &neighbours[lane.peer]});
  }

  void finish(const std::function<void()>& own_work) {
    try {
      const auto go_on = [&] { standing_.wait(awaited().awaited, [&] { return step(); }); };
      while (!std::ranges::all_of(states_, is_served)) go_on();
      own_work();
      while (left_ > 0) go_on();
    } catch (...) {
      for (const State& state : states_) state.peer->out.state().withdrawn = true;
      throw;
    }
  }

 private:
  enum class Phase : std::uint8_t { kNew, kInPlace, kThroughRing };
  struct Cursor {
    std::size_t index = 0;  // In the lane.
    Phase phase = Phase::kNew;
    std::int64_t done = 0;  // Elements.
  };
  struct State {
    const Lane* lane;
    Neighbour* peer;
    Cursor out;
    Cursor in;
    std::int64_t refusals = 0;             // Before the current offer.
    const std::int64_t* header = nullptr;  // Of the current intake, while it is read in place.
  };

  /// Whether the peer has nothing left to do but read its last offer in place.
  static bool is_served(const State& s) {
    const std::size_t begun = s.out.index + (s.out.phase == Phase::kInPlace ? 1 : 0);
    return s.in.index == s.lane->intakes.size() && begun == s.lane->offers.size();
  }

  const Neighbour& awaited() const {
    return *std::ranges::find_if(states_, [](const State& s) {
              return s.in.index < s.lane->intakes.size() || s.out.index < s.lane->offers.size();
            })->peer;
  }

  bool step() {
    bool moved = false;
    for (State& state : states_) {
      while (state.out.index < state.lane->offers.size() && send(state)) moved = true;
    }
    for (State& state : states_) {
      if (state.in.index < state.lane->intakes.size()) moved = receive(state) || moved;
    }
    return moved;
  }

  void point(const Piece& piece, std::vector<void*>& pointers) const {
    pointers.clear();
    for (const std::int32_t base : piece.bases) {
      pointers.push_back(base == kInRing ? nullptr : bases_[base]);
    }
  }

  static Range next_part(const Piece& piece, const Cursor& cursor, std::int64_t most) {
    const std::int64_t start = piece.part.start + cursor.done;
    return {start, std::min(start + most, piece.part.stop)};
  }

  static void run_part(const Piece& piece, Range part, std::span<void* const> pointers,
                       std::int64_t whole_bytes) {
    if (piece.whole && part == piece.part) return piece.whole->run(pointers, nullptr);
    compile(piece.ops, part, whole_bytes)->run(pointers, nullptr);
  }

  bool end_offer(State& state, const Outgoing& offer, LinkKind way) {
    count_carried(way, offer.part.size() * offer.element_bytes * std::ssize(offer.ops));
    state.out = {state.out.index + 1};
    --left_;
    return true;
  }

  bool send_header(State& state, const Outgoing& offer) {
    Ring& ring = state.peer->out;
    auto* header = reinterpret_cast<std::int64_t*>(
        ring.reserve(header_bytes(offer.ops.size(), offer.ops[0].extent.size())));
    if (header == nullptr) return false;
    const bool in_place = offer.suits_reading && ring.state().reads_in_place;
    *header++ = in_place ? 1 : 0;
    for (const BoxOp& op : offer.ops) {
      const Operand& view = op.sources[0];
      *header++ = address_of(bases_[offer.bases[view.address.base]]) + view.address.offset;
      header = std::ranges::copy(view.strides, header).out;
    }
    state.refusals = ring.state().refusals;
    state.out.phase = in_place ? Phase::kInPlace : Phase::kThroughRing;
    ring.commit();
    return true;
  }

  bool send(State& state) {
    const Outgoing& offer = flow_.offers_[state.lane->offers[state.out.index]];
    Ring& ring = state.peer->out;
    if (offer.is_large && state.out.phase == Phase::kNew) return send_header(state, offer);
    if (state.out.phase == Phase::kInPlace) {
      if (!ring.drained()) return false;
      if (ring.state().refusals == state.refusals)
        return end_offer(state, offer, LinkKind::kInPlace);
      state.out.phase = Phase::kThroughRing;
    }
    const Range part = next_part(offer, state.out, offer.chunk);
    const std::int64_t bytes = part.size() * offer.element_bytes;
    const char* record = ring.reserve(bytes * std::ssize(offer.ops));
    if (record == nullptr) return false;
    point(offer, pointers_);
    for (std::int64_t v = 0; v < std::ssize(offer.ops); ++v) {
      pointers_[2 * v + 1] = box_start(record + v * bytes, part.start, offer.element_bytes);
    }
    run_part(offer, part, pointers_, 0);
    ring.commit();
    state.out.done += part.size();
    return part.stop < offer.part.stop || end_offer(state, offer, LinkKind::kSharedMemory);
  }

  /// Takes the header of one feed of a large intake. One that is read in place stays in the ring,
  /// which keeps its owner waiting.
  static bool receive_header(State& from, const Incoming& intake, const Incoming::Feed& feed) {
    const std::size_t rank = intake.ops[0].extent.size();
    Ring& ring = from.peer->in;
    from.header =
        reinterpret_cast<std::int64_t*>(ring.peek(header_bytes(feed.sources.size(), rank)));
    if (from.header == nullptr) return false;
    bool readable = from.header[0] != 0;
    for (std::size_t v = 0; readable && v < feed.sources.size(); ++v) {
      readable = can_read(from.peer->pid, from.header[1 + v * (1 + rank)]);
      if (!readable) ++ring.state().refusals;
    }
    from.in.phase = readable ? Phase::kInPlace : Phase::kThroughRing;
    if (!readable) ring.consume();
    return true;
  }

  bool receive(State& first) {
    const std::size_t index = first.lane->intakes[first.in.index];
    const Incoming& intake = flow_.intakes_[index];
    bool through_ring = false;
    bool in_place = false;
    for (const Incoming::Feed& feed : intake.feeds) {
      State& from = states_[feed.lane];
      if (from.lane->intakes[from.in.index] != index) return false;
      const bool unopened = intake.is_large && from.in.phase == Phase::kNew;
      if (unopened && !receive_header(from, intake, feed)) return false;
      (from.in.phase == Phase::kInPlace ? in_place : through_ring) = true;
    }
    const Range part = next_part(
        intake, first.in, through_ring ? intake.chunk : kMostReadBytes / intake.element_bytes);
    const std::int64_t bytes = part.size() * intake.element_bytes;
    point(intake, pointers_);
    for (const Incoming::Feed& feed : intake.feeds) {
      State& from = states_[feed.lane];
      if (from.in.phase == Phase::kInPlace) continue;
      const char* record = from.peer->in.peek(bytes * std::ssize(feed.sources));
      if (record == nullptr) return false;
      for (const std::size_t source : feed.sources) {
        pointers_[source] = box_start(record, part.start, intake.element_bytes);
        record += bytes;
      }
    }
    in_place ? read_and_run(intake, part) : run_part(intake, part, pointers_, flow_.bytes_written_);

    const bool ended = part.stop == intake.part.stop;
    for (const Incoming::Feed& feed : intake.feeds) {
      State& from = states_[feed.lane];
      if (ended || from.in.phase != Phase::kInPlace) from.peer->in.consume();
      from.in.done += part.size();
      if (ended) from.in = {from.in.index + 1};
    }
    if (ended) --left_;
    return true;
  }

  /// A plain copy is read straight into its destination. Anything else is read a little at a time
  /// into memory that stays in the cache, where the op then takes it.
  void read_and_run(const Incoming& intake, Range whole) {
    const BoxOp& op = intake.ops[0];
    const Operand& sink = op.destinations[0];
    const bool straight = op.is_plain_copy() && op.destinations.size() == 1 &&
                          run_bytes(op.extent, sink.strides, op.to) >= kLongRunBytes / 8;
    const std::int64_t step = std::max<std::int64_t>(
        (straight ? 4 * kReadBytes : kReadBytes / std::ssize(op.sources)) / intake.element_bytes,
        1);
    std::atomic<const Neighbour*> unreadable = nullptr;
    parallel_for(ceil_div(whole.size(), step), [&](std::size_t i) {
      const std::int64_t start = whole.start + static_cast<std::int64_t>(i) * step;
      const Range part{start, std::min(start + step, whole.stop)};
      thread_local std::vector<char> nearby;
      if (!straight)
        nearby.resize(std::max(nearby.size(), op.sources.size() * step * intake.element_bytes));
      std::vector<void*> pointers = pointers_;
      for (const Incoming::Feed& feed : intake.feeds) {
        const State& from = states_[feed.lane];
        if (from.in.phase != Phase::kInPlace) continue;
        const std::int64_t* view = from.header + 1;
        for (const std::size_t s : feed.sources) {
          if (!straight) {
            pointers[s] =
                box_start(&nearby[s * step * intake.element_bytes], start, intake.element_bytes);
          }
          const Operand there{{0, *view}, Dims(view + 1, view + 1 + op.extent.size())};
          Operand here = straight ? sink : op.sources[s];
          here.address.offset += address_of(pointers[here.address.base]);
          if (!read_in_place(from.peer->pid, {op.extent, {there}, {here}, op.from, op.from},
                             part) ||
              from.peer->in.state().withdrawn) {
            unreadable = from.peer;
          }
          view += 1 + op.extent.size();
        }
      }
      if (!straight) run_part(intake, part, pointers, flow_.bytes_written_);
    });
    if (const Neighbour* peer = unreadable) {
      standing_.blame(fmt::format("the memory of {} could no longer be read", peer->name));
    }
  }

  const Flow& flow_;
  Standing& standing_;
  std::span<void* const> bases_;
  std::size_t left_;  // Offers and intakes.
  std::vector<State> states_;
  std::vector<void*> pointers_;
};

void Flow::run(Neighbours& neighbours, std::span<void* const> bases,
               const std::function<void()>& own_work) const {
  Run(*this, neighbours, bases).finish(own_work);
}

}  // namespace shardmesh::direct
// NOLINTEND(performance-no-int-to-ptr)
