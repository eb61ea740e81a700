#include "shardmesh/plan/lowering.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>

#include "shardmesh/core/reserve.h"
#include "shardmesh/plan/bundles.h"
#include "shardmesh/plan/component.h"
#include "shardmesh/plan/routes.h"

namespace shardmesh {
namespace {

/// What equal moves share.
struct Planned {
  Planned(const Move& move, const Rank& rank)
      : routes(move, rank), tilings{Tiling::of_source(move), Tiling::of_destination(move)} {}

  Routes routes;
  Tilings tilings;
};

}  // namespace

/// Lays out each round's messages in staging memory, and turns its tasks into ops.
///
/// Take rank 0 of two, going from rows to columns. It has three tasks: keep the top left block,
/// send the top right one, and receive the bottom left one. The first becomes an op. The second is
/// strided, so it becomes an op that packs it and a send; the third is contiguous in the result, so
/// it becomes only a receive. With a direct peer, those two are an offer and an intake instead.
class Lowering::RoundBuilder {
 public:
  RoundBuilder(const Plan& plan, const Rank& rank, const ComponentViews& views, const Reach& reach)
      : plan_(plan), views_(views), reach_(reach) {
    for (std::size_t tensor = 0; tensor < plan.num_tensors(); ++tensor) {
      if (plan.move_index(tensor) == planned_.size()) {
        planned_.push_back(std::make_unique<Planned>(plan.move(tensor), rank));
      }
    }
  }

  /// Raises `scratch_bytes` to what the round stages.
  Round build(const std::vector<Share>& shares, std::int64_t& scratch_bytes) {
    round_ = Round(kMaxStages);
    bundles_.clear();
    used_ = 0;
    // Pieces can share a message only if two of them go the same way between the same ranks.
    bundling_ = shares.size() > 1 ||
                !planned_[plan_.move_index(shares[0].tensor)]->routes.has_one_piece_per_peer();
    for (const Share& share : shares) {
      if (bundling_) for_each_task(share, [&] { measure_bundles(); });
    }
    for (const Share& share : shares) {
      for_each_task(share, [&] { lower(); });
      flush();
      components_.clear();
      last_offers_.clear();
      recent_ = {};
    }
    scratch_bytes = std::max(scratch_bytes, used_);
    while (!round_.empty() && round_.back().empty()) round_.pop_back();
    return std::move(round_);
  }

 private:
  enum Direction : bool { kReceive, kSend };

  template <class Visit>
  void for_each_task(const Share& share, Visit visit) {
    share_ = &share;
    move_ = &plan_.move(share.tensor);
    current_ = planned_[plan_.move_index(share.tensor)].get();
    for (int e = 0; e < kMaxStages; ++e)
      wire_sizes_[e] = size_of(current_->routes.message_dtype(e));
    for (const Task& task : current_->routes.tasks()) {
      const auto boundary = [&](std::int64_t k) {
        return task.part.start + cut(task.part.size(), k, share.parts, share.roomy ? kCutGrain : 1);
      };
      task_ = &task;
      part_ = share.parts == 1 ? task.part : Range{boundary(share.part), boundary(share.part + 1)};
      if (!part_.empty()) visit();
    }
  }

  int exchange(Direction way) const { return way == kSend ? task_->stage : task_->stage - 1; }
  DType wire(Direction way) const { return current_->routes.message_dtype(exchange(way)); }
  std::int64_t wire_size(Direction way) const { return wire_sizes_[exchange(way)]; }
  std::int64_t bytes(Direction way) const { return part_.size() * wire_size(way); }
  std::int64_t alignment(Direction way) const {
    return share_->roomy ? kStagingAlignment : wire_size(way);
  }
  bool is_small(Direction way) const {
    return task_->part.size() * wire_size(way) < kOwnMessageBytes;
  }

  bool is_direct(const Port& port) const {
    return reach_.is_direct && port.is_message() && reach_.is_direct(port.peer);
  }
  /// After the first exchange, a direct peer reads a result as it lies.
  DType direct_wire(Direction way) const {
    return exchange(way) == 0 ? wire(way) : move_->to.dtype;
  }

  void measure_bundles() {
    const auto measure = [&](Direction way, std::span<const Port> ports) {
      for (const Port& port : ports) {
        if (!port.is_message() || !is_small(way) || is_direct(port)) continue;
        Bundle& b = bundles_.add(2 * exchange(way) + way, port.peer);
        ++b.pieces;
        b.bytes = align(b.bytes, wire_size(way)) + bytes(way);
        b.alignment = std::max(b.alignment, static_cast<std::int32_t>(alignment(way)));
      }
    };
    measure(kReceive, current_->routes.sources(*task_));
    measure(kSend, current_->routes.sinks(*task_));
  }

  /// For a power of two.
  static std::int64_t align(std::int64_t offset, std::int64_t alignment) {
    return (offset + alignment - 1) & -alignment;
  }

  Address reserve(std::int64_t bytes, std::int64_t alignment) {
    const std::int64_t offset = align(used_, alignment);
    used_ = offset + bytes;
    return {kScratchBase, offset};
  }

  void post(Direction way, const Message& message) {
    Stage& stage = round_[exchange(way)];
    std::vector<Message>& messages = way == kSend ? stage.sends : stage.receives;
    if (!bundling_ && messages.empty())
      reserve_to_fill(messages, current_->routes.num_messages(way == kSend));
    messages.push_back(message);
  }

  /// The current part's place in a bundle, unless it travels alone. Asked once for each message
  /// port, in the order of `measure_bundles`.
  std::optional<Address> join_bundle(Direction way, const Rank& peer) {
    if (!bundling_ || !is_small(way)) return std::nullopt;
    Bundle& b = bundles_.next();
    if (b.pieces == 1) return std::nullopt;
    if (b.filled_to < 0) {
      b.filled_to = reserve(b.bytes, b.alignment).offset;
      post(way, {peer, {kScratchBase, b.filled_to}, b.bytes});
    }
    const std::int64_t start = align(b.filled_to, wire_size(way));
    b.filled_to = start + bytes(way);
    return Address{kScratchBase, start};
  }

  /// The view of the whole box under which the current part starts at `address`.
  OperandRef message_view(Address address, Direction way) {
    Dims& strides = message_strides_[exchange(way)];
    if (strides.empty()) {
      strides = dense_strides(extent_);
      for (std::int64_t& stride : strides) stride *= wire_size(way);
    }
    address.offset -= part_.start * wire_size(way);
    return {address, &strides};
  }

  OperandRef component_view(SideIndex side, std::int32_t position) {
    auto& [known, component] = recent_[side];
    if (component == nullptr || known != position) {
      auto found = components_.find({side, position});
      if (found == components_.end()) {
        const ComponentView view =
            views_ ? views_(share_->tensor, side, position) : ComponentView{1 + side, nullptr};
        found = components_
                    .try_emplace({side, position}, current_->tilings[side], position, view,
                                 (side == kFrom ? move_->from : move_->to).dtype)
                    .first;
      }
      recent_[side] = {position, &found->second};
    }
    return component->find(box_, side);
  }

  std::optional<Address> contiguous(const OperandRef& operand, DType dtype) const {
    if (operand.address.base >= reach_.first_foreign_base) return std::nullopt;
    return contiguous_part(extent_, operand.address, *operand.strides, dtype, part_);
  }

  /// The first destination in which the current part is contiguous, and where.
  auto contiguous_destination() {
    for (auto operand = op_.destinations.begin(); operand != op_.destinations.end(); ++operand) {
      if (const auto at = contiguous(*operand, op_.to)) return std::pair(operand, at);
    }
    return std::pair(op_.destinations.end(), std::optional<Address>());
  }

  /// Adds a received source. A lone one may arrive straight in a destination, which then serves as
  /// the source for the others.
  void receive(const Rank& peer) {
    std::optional<Address> address = join_bundle(kReceive, peer);
    if (!address) {
      if (task_->num_sources == 1 && op_.from == op_.to) {
        const auto found = contiguous_destination();
        address = found.second;
        if (address) op_.destinations.erase(found.first);
      }
      if (!address) address = reserve(bytes(kReceive), alignment(kReceive));
      post(kReceive, {peer, *address, bytes(kReceive)});
    }
    op_.sources.push_back(message_view(*address, kReceive));
  }

  /// Where the current part will lie as a message once the op has run, if anywhere.
  std::optional<Address> sendable_in_place() {
    if (task_->num_sources == 1 && !takes_offers_ && op_.from == wire(kSend)) {
      if (const auto at = contiguous(op_.sources[0], op_.from)) return at;
    }
    return op_.to == wire(kSend) ? contiguous_destination().second : std::nullopt;
  }

  /// Posts the task's sends, and notes the staging views that must be written for them.
  void send() {
    staged_.clear();
    std::optional<Address> alone;
    for (const Port& port : current_->routes.sinks(*task_)) {
      if (!port.is_message() || is_direct(port)) continue;
      if (const auto address = join_bundle(kSend, port.peer)) {
        staged_.push_back(message_view(*address, kSend));
        continue;
      }
      if (!alone) alone = sendable_in_place();
      if (!alone) {
        alone = reserve(bytes(kSend), alignment(kSend));
        staged_.push_back(message_view(*alone, kSend));
      }
      post(kSend, {port.peer, *alone, bytes(kSend)});
    }
  }

  /// Offers the current part, which lies in `view` once the task's stage has run.
  void offer(std::int32_t peer, const OperandRef& view, DType dtype) {
    std::vector<Offer>& offers = round_[task_->stage + 1].offers;
    const std::int64_t operands = task_->stage == 0 ? current_->tilings[kFrom].pending.size() : 1;
    // The peer reads all the operands of one cell at once, so they make one offer.
    auto* last =
        operands > 1 ? &last_offers_.try_emplace(peer, SIZE_MAX, 0).first->second : nullptr;
    if (last != nullptr && last->first == task_->box) {
      offers[last->second].views.push_back({view.address, *view.strides});
      return;
    }
    if (last != nullptr) *last = {task_->box, offers.size()};
    offers.push_back({peer,
                      extent_,
                      part_,
                      {{view.address, *view.strides}},
                      dtype,
                      direct_wire(kSend),
                      operands});
  }

  /// Makes the current op, whose direct sources are still missing, an intake.
  void take_in(std::span<const Port> ports) {
    Intake intake{{extent_, {}, {}, direct_wire(kReceive), op_.to, op_.reduction}, part_};
    auto local = op_.sources.begin();
    for (const Port& port : ports) {
      intake.peers.push_back(is_direct(port) ? port.peer.process : Intake::kLocal);
      if (is_direct(port)) {
        intake.op.sources.push_back(dense_operand({}, extent_, intake.op.from));
      } else {
        intake.op.sources.push_back({local->address, *local->strides});
        ++local;
      }
    }
    for (const OperandRef& sink : op_.destinations) {
      intake.op.destinations.push_back({sink.address, *sink.strides});
    }
    round_[task_->stage].intakes.push_back(std::move(intake));
  }

  /// Lets go of everything that the ops so far point to.
  void flush() {
    for (OpSeries& series : series_) series.flush();
    for (Dims& strides : message_strides_) strides.clear();
  }

  void lower() {
    const Routes& routes = current_->routes;
    box_ = routes.box(*task_);
    if (!std::ranges::equal(box_.extent, extent_)) {
      flush();
      extent_.assign(box_.extent.begin(), box_.extent.end());
    }
    const Side& read = task_->num_sources == 0 ? move_->to : move_->from;
    op_.extent = &extent_;
    op_.part = part_;
    op_.from = task_->stage > 0 ? wire(kReceive) : read.dtype;
    op_.to = move_->to.dtype;
    op_.reduction = read.layout.partial().reduction;
    op_.fill = task_->fills ? &*move_->mapping->fill : nullptr;
    op_.sources.clear();
    op_.destinations.clear();
    for (const Port& port : routes.sinks(*task_)) {
      if (!port.is_message()) op_.destinations.push_back(component_view(kTo, port.position));
    }
    const std::optional<OperandRef> result =
        op_.destinations.empty() ? std::nullopt : std::optional(op_.destinations[0]);
    takes_offers_ = false;
    for (const Port& port : routes.sources(*task_)) {
      if (is_direct(port)) {
        takes_offers_ = true;
      } else if (port.is_message()) {
        receive(port.peer);
      } else {
        op_.sources.push_back(component_view(kFrom, port.position));
      }
    }
    send();
    for (const Port& port : routes.sinks(*task_)) {
      if (!is_direct(port)) continue;
      const bool first = task_->stage == 0;
      offer(port.peer.process, first ? op_.sources[0] : *result, first ? op_.from : op_.to);
    }

    // Messages in another dtype than the result's take an op of their own.
    const bool apart = !staged_.empty() && wire(kSend) != op_.to;
    if (!apart) {
      for (const OperandRef& operand : staged_) op_.destinations.push_back(operand);
    }
    // Only a relay sends in another dtype, and its source is on another host.
    if (takes_offers_) return take_in(routes.sources(*task_));
    std::vector<BoxOp>& ops = round_[task_->stage].ops;
    if (!op_.destinations.empty()) series_[0].add(op_, ops);
    if (apart) {
      op_.destinations.swap(staged_);
      op_.to = wire(kSend);
      series_[1].add(op_, ops);
    }
  }

  const Plan& plan_;
  const ComponentViews& views_;
  const Reach& reach_;
  std::vector<std::unique_ptr<Planned>> planned_;

  // Of the current round.
  Round round_;
  bool bundling_ = false;
  Bundles bundles_;
  std::int64_t used_ = 0;

  // Of the current share.
  const Share* share_ = nullptr;
  const Move* move_ = nullptr;
  const Planned* current_ = nullptr;
  std::array<std::int64_t, kMaxStages> wire_sizes_{};
  std::map<std::pair<SideIndex, std::int32_t>, Component> components_;
  std::array<std::pair<std::int32_t, Component*>, 2> recent_{};
  std::array<OpSeries, 2> series_;
  /// By peer: the box of the last operand offered to it, and that offer's index.
  std::map<std::int32_t, std::pair<std::size_t, std::size_t>> last_offers_;

  // Of the current task.
  const Task* task_ = nullptr;
  Range part_;
  Box box_;
  Dims extent_;
  std::array<Dims, kMaxStages> message_strides_;  // By exchange; empty until they are needed.
  OpSketch op_;
  bool takes_offers_ = false;
  std::vector<OperandRef> staged_;
};

Lowering::Lowering(const Plan& plan, const Rank& rank, const ComponentViews& views,
                   const Reach& reach)
    : plan_(plan), builder_(std::make_unique<RoundBuilder>(plan, rank, views, reach)) {}

Lowering::~Lowering() = default;

Round Lowering::round(std::int64_t number) {
  return builder_->build(plan_.rounds()[number], scratch_bytes_);
}

}  // namespace shardmesh
