#include "shardmesh/plan/schedule.h"

#include <algorithm>
#include <map>
#include <memory>
#include <tuple>

#include "shardmesh/plan/routes.h"

namespace shardmesh {
namespace {

Operand dense_operand(Address address, const Dims& extent, DType dtype) {
  Operand operand{address, dense_strides(extent)};
  for (std::int64_t& stride : operand.strides) stride *= size_of(dtype);
  return operand;
}

/// What equal moves share.
struct Planned {
  Planned(const Move& move, const Rank& rank)
      : routes(move, rank), tilings{Tiling::of_source(move), Tiling::of_destination(move)} {}

  Routes routes;
  Tilings tilings;
};

/// Lays out one round's messages in staging memory, and turns its tasks into ops.
class RoundBuilder {
 public:
  RoundBuilder(const Plan& plan, const ComponentViews& views,
               const std::vector<std::unique_ptr<Planned>>& planned)
      : plan_(plan), views_(views), planned_(planned), round_(kMaxStages) {}

  /// Raises `scratch_bytes` to what the round stages.
  Round build(const std::vector<Share>& shares, std::int64_t& scratch_bytes) && {
    for_each_task(shares, [&] { measure_bundles(); });
    for_each_task(shares, [&] { lower(); });
    scratch_bytes = std::max(scratch_bytes, used_);
    while (!round_.empty() && round_.back().ops.empty() && round_.back().sends.empty() &&
           round_.back().receives.empty()) {
      round_.pop_back();
    }
    return std::move(round_);
  }

 private:
  /// The small pieces that pass one way between this rank and a peer in one exchange.
  struct Bundle {
    std::int64_t pieces = 0;
    std::int64_t bytes = 0;
    std::int64_t alignment = 1;
    std::optional<std::int64_t> offset;
    std::int64_t filled = 0;
  };
  enum Direction : bool { kReceive, kSend };

  template <class Visit>
  void for_each_task(const std::vector<Share>& shares, Visit visit) {
    for (const Share& share : shares) {
      share_ = &share;
      current_ = planned_[plan_.move_index(share.tensor)].get();
      for (const Task& task : current_->routes.tasks()) {
        const auto boundary = [&](std::int64_t k) {
          return task.part.start +
                 cut(task.part.size(), k, share.parts, share.roomy ? kCutGrain : 1);
        };
        task_ = &task;
        part_ = {boundary(share.part), boundary(share.part + 1)};
        if (!part_.empty()) visit();
      }
    }
  }

  int exchange(Direction way) const { return way == kSend ? task_->stage : task_->stage - 1; }
  DType wire(Direction way) const { return current_->routes.message_dtype(exchange(way)); }
  std::int64_t bytes(Direction way) const { return part_.size() * size_of(wire(way)); }
  std::int64_t alignment(Direction way) const {
    return share_->roomy ? kStagingAlignment : size_of(wire(way));
  }
  bool is_small(Direction way) const {
    return task_->part.size() * size_of(wire(way)) < kOwnMessageBytes;
  }
  Bundle& bundle(Direction way, const Rank& peer) { return bundles_[{exchange(way), way, peer}]; }

  void measure_bundles() {
    const Routes& routes = current_->routes;
    for (const Direction way : {kReceive, kSend}) {
      for (const Port& port : way == kSend ? routes.sinks(*task_) : routes.sources(*task_)) {
        if (!port.is_message() || !is_small(way)) continue;
        Bundle& b = bundle(way, port.peer);
        ++b.pieces;
        b.bytes = round_up(b.bytes, size_of(wire(way))) + bytes(way);
        b.alignment = std::max(b.alignment, alignment(way));
      }
    }
  }

  Address reserve(std::int64_t bytes, std::int64_t alignment) {
    const std::int64_t offset = round_up(used_, alignment);
    used_ = offset + bytes;
    return {kScratchBase, offset};
  }

  void post(Direction way, const Message& message) {
    Stage& stage = round_[exchange(way)];
    (way == kSend ? stage.sends : stage.receives).push_back(message);
  }

  /// The current part's place in a bundle, unless it travels alone.
  std::optional<Address> join_bundle(Direction way, const Rank& peer) {
    if (!is_small(way)) return std::nullopt;
    Bundle& b = bundle(way, peer);
    if (b.pieces == 1) return std::nullopt;
    if (!b.offset) {
      b.offset = reserve(b.bytes, b.alignment).offset;
      post(way, {peer, {kScratchBase, *b.offset}, b.bytes});
    }
    const std::int64_t start = round_up(b.filled, size_of(wire(way)));
    b.filled = start + bytes(way);
    return Address{kScratchBase, *b.offset + start};
  }

  /// The view of the whole box under which the current part starts at `address`.
  Operand message_view(Address address, DType dtype) const {
    address.offset -= part_.start * size_of(dtype);
    return dense_operand(address, extent_, dtype);
  }

  Operand component_view(SideIndex side, std::int64_t position) const {
    const Move& move = plan_.move(share_->tensor);
    const ComponentView view =
        views_ ? views_(share_->tensor, side, position) : ComponentView{1 + side, nullptr};
    const std::span<const Range> box = current_->routes.box(*task_);
    Operand operand{{view.base, 0}, Dims(box.size())};
    const std::int64_t element = size_of((side == kFrom ? move.from : move.to).dtype);
    std::int64_t dense = 1;
    for (std::size_t d = box.size(); d-- > 0;) {
      const Partition& dim = current_->tilings[side].dims[d];
      const std::int64_t piece = dim.piece_of(position);
      const std::int64_t segment = dim.segment_at(box[d].start);
      const std::int64_t start =
          dim.local_offset(segment, piece) + box[d].start - dim.range(segment, piece).start;
      operand.strides[d] = element * (view.strides != nullptr ? (*view.strides)[d] : dense);
      operand.address.offset += start * operand.strides[d];
      if (view.strides == nullptr) dense *= dim.piece_size(piece);
    }
    return operand;
  }

  /// The first of `operands` in which the current part is contiguous, and where.
  auto find_contiguous(std::vector<Operand>& operands, DType dtype) const {
    for (auto operand = operands.begin(); operand != operands.end(); ++operand) {
      if (const auto at = contiguous_part(extent_, *operand, dtype, part_)) {
        return std::pair(operand, *at);
      }
    }
    return std::pair(operands.end(), Address{});
  }

  /// Adds a received source to `op`. A lone one may arrive straight in a destination, which then
  /// serves as the source for the others.
  void receive(const Rank& peer, BoxOp& op) {
    std::optional<Address> address = join_bundle(kReceive, peer);
    if (!address) {
      if (task_->num_sources == 1 && op.from == op.to) {
        if (const auto found = find_contiguous(op.destinations, op.to);
            found.first != op.destinations.end()) {
          address = found.second;
          op.destinations.erase(found.first);
        }
      }
      if (!address) address = reserve(bytes(kReceive), alignment(kReceive));
      post(kReceive, {peer, *address, bytes(kReceive)});
    }
    op.sources.push_back(message_view(*address, op.from));
  }

  /// Where the current part will lie as a message once `op` has run, if anywhere.
  std::optional<Address> sendable_in_place(BoxOp& op) const {
    if (op.sources.size() == 1 && op.from == wire(kSend)) {
      if (const auto at = contiguous_part(extent_, op.sources[0], op.from, part_)) return at;
    }
    if (op.to != wire(kSend)) return std::nullopt;
    const auto found = find_contiguous(op.destinations, op.to);
    return found.first == op.destinations.end() ? std::nullopt : std::optional(found.second);
  }

  /// Posts the task's sends, and returns the staging views that must be written for them.
  std::vector<Operand> send(BoxOp& op) {
    std::vector<Operand> staged;
    std::optional<Address> alone;
    for (const Port& port : current_->routes.sinks(*task_)) {
      if (!port.is_message()) continue;
      if (const auto address = join_bundle(kSend, port.peer)) {
        staged.push_back(message_view(*address, wire(kSend)));
        continue;
      }
      if (!alone) alone = sendable_in_place(op);
      if (!alone) {
        alone = reserve(bytes(kSend), alignment(kSend));
        staged.push_back(message_view(*alone, wire(kSend)));
      }
      post(kSend, {port.peer, *alone, bytes(kSend)});
    }
    return staged;
  }

  void lower() {
    const Move& move = plan_.move(share_->tensor);
    const Routes& routes = current_->routes;
    extent_.clear();
    for (const Range& range : routes.box(*task_)) extent_.push_back(range.size());

    BoxOp op{.extent = extent_, .from = move.from.dtype, .to = move.to.dtype};
    op.reduction = (task_->num_sources == 0 ? move.to : move.from).layout.partial().reduction;
    if (task_->num_sources == 0) op.from = op.to;
    if (task_->stage > 0) op.from = wire(kReceive);
    for (const Port& port : routes.sinks(*task_)) {
      if (!port.is_message()) op.destinations.push_back(component_view(kTo, port.position));
    }
    for (const Port& port : routes.sources(*task_)) {
      if (port.is_message()) {
        receive(port.peer, op);
      } else {
        op.sources.push_back(component_view(kFrom, port.position));
      }
    }

    std::vector<BoxOp>& ops = round_[task_->stage].ops;
    std::vector<Operand> staged = send(op);
    if (!staged.empty() && wire(kSend) != op.to) {
      append_part({extent_, op.sources, std::move(staged), op.from, wire(kSend), op.reduction},
                  part_, ops);
    } else {
      std::move(staged.begin(), staged.end(), std::back_inserter(op.destinations));
    }
    if (!op.destinations.empty()) append_part(std::move(op), part_, ops);
  }

  const Plan& plan_;
  const ComponentViews& views_;
  const std::vector<std::unique_ptr<Planned>>& planned_;
  Round round_;
  std::map<std::tuple<int, Direction, Rank>, Bundle> bundles_;
  std::int64_t used_ = 0;

  const Share* share_ = nullptr;
  const Planned* current_ = nullptr;
  const Task* task_ = nullptr;
  Range part_;
  Dims extent_;
};

/// One collective between a copy in and a copy out, each only for a strided component.
Schedule native_schedule(const Plan& plan, const NativeCollective& native, const Rank& rank,
                         const ComponentViews& views) {
  const Move& move = plan.move(0);
  const DType dtype = move.to.dtype;
  const std::int64_t position = move.to.placement.positions_in(rank).at(0);
  const std::int64_t first = position - native.axes.offset_of(native.axes.index_of(position));
  CollectiveCall call{.kind = native.kind,
                      .root = static_cast<std::int32_t>(native.root),
                      .count = INT64_MAX,
                      .dtype = dtype,
                      .reduction = move.from.layout.partial().reduction};
  for (std::int64_t k = 0; k < native.axes.size(); ++k) {
    call.group.push_back(move.to.placement[first + native.axes.offset_of(k)].rank.process);
  }

  Schedule schedule{.rounds = {Round(2)}};
  Round& round = schedule.rounds[0];
  for (const SideIndex side : {kFrom, kTo}) {
    const Side& end = side == kFrom ? move.from : move.to;
    if (!end.placement[position].present()) continue;
    const Dims extent = end.layout.shard_shape(move.shape, position);
    const Range all{0, num_elements(extent)};
    if (all.empty()) return {.rounds = {Round()}};  // As for the whole group.
    call.count = std::min(call.count, all.size());
    const ComponentView view = views ? views(0, side, position) : ComponentView{1 + side, nullptr};
    Operand component{{view.base, 0}, view.strides ? *view.strides : dense_strides(extent)};
    for (std::int64_t& stride : component.strides) stride *= size_of(dtype);
    Address& address = side == kFrom ? call.input : call.output;
    address = component.address;
    if (contiguous_part(extent, component, dtype, all)) continue;
    address = {kScratchBase, round_up(schedule.scratch_bytes, kStagingAlignment)};
    schedule.scratch_bytes = address.offset + all.size() * size_of(dtype);
    BoxOp op{extent, {component}, {dense_operand(address, extent, dtype)}, dtype, dtype};
    if (side == kTo) std::swap(op.sources, op.destinations);
    append_part(std::move(op), all, round[side].ops);
  }
  if (!move.from.placement[position].present()) call.input = call.output;
  round[0].collective = std::move(call);
  return schedule;
}

/// Moves the odd rounds' staging to a second half of the scratch.
void separate_lanes(Schedule& schedule) {
  const std::int64_t lane_bytes = round_up(schedule.scratch_bytes, kStagingAlignment);
  schedule.scratch_bytes = 2 * lane_bytes;
  const auto shift = [&](auto& item) {
    if (item.address.base == kScratchBase) item.address.offset += lane_bytes;
  };
  for (std::size_t r = 1; r < schedule.rounds.size(); r += 2) {
    for (Stage& stage : schedule.rounds[r]) {
      for (BoxOp& op : stage.ops) op.for_each_operand(shift);
      std::for_each(stage.sends.begin(), stage.sends.end(), shift);
      std::for_each(stage.receives.begin(), stage.receives.end(), shift);
    }
  }
}

}  // namespace

Schedule make_schedule(const Plan& plan, const Rank& rank, const ComponentViews& views) {
  if (const auto& native = plan.native()) return native_schedule(plan, *native, rank, views);
  std::vector<std::unique_ptr<Planned>> planned;
  for (std::size_t tensor = 0; tensor < plan.num_tensors(); ++tensor) {
    if (plan.move_index(tensor) == planned.size()) {
      planned.push_back(std::make_unique<Planned>(plan.move(tensor), rank));
    }
  }
  Schedule schedule{.lanes = plan.rounds().lanes()};
  for (std::int64_t r = 0; r < plan.rounds().size(); ++r) {
    schedule.rounds.push_back(
        RoundBuilder(plan, views, planned).build(plan.rounds()[r], schedule.scratch_bytes));
  }
  if (schedule.lanes > 1) separate_lanes(schedule);
  return schedule;
}

}  // namespace shardmesh
