#include "shardmesh/plan/schedule.h"

#include <algorithm>

#include "shardmesh/plan/lowering.h"

namespace shardmesh {
namespace {

/// One collective for each part, between a copy in and a copy out that only a strided component
/// needs.
Schedule native_schedule(const Plan& plan, const NativeCollective& native, const Rank& rank,
                         const ComponentViews& views) {
  const Move& move = plan.move(0);
  const DType dtype = move.to.dtype;
  const std::int64_t position = move.to.placement.positions_in(rank).at(0);
  const std::int64_t first = position - native.axes.offset_of(native.axes.index_of(position));
  CollectiveCall common{.kind = native.kind,
                        .root = static_cast<std::int32_t>(native.root),
                        .count = INT64_MAX,
                        .dtype = dtype,
                        .reduction = move.from.layout.partial().reduction};
  for (std::int64_t k = 0; k < native.axes.size(); ++k) {
    common.group.push_back(move.to.placement[first + native.axes.offset_of(k)].rank.process);
  }

  const bool has_input =
      native.kind != CollectiveKind::kBroadcast || native.axes.index_of(position) == native.root;
  Schedule schedule;
  const auto make_round = [&](std::int64_t number) {
    Round round(2);
    CollectiveCall call = common;
    std::int64_t staged = 0;
    for (const SideIndex side : {kFrom, kTo}) {
      const Side& end = side == kFrom ? move.from : move.to;
      if (side == kFrom && !has_input) continue;
      const Dims extent =
          end.layout.shard_shape(side == kFrom ? move.shape : move.to_shape(), position);
      const Range part{cut(num_elements(extent), number, native.parts, kCutGrain),
                       cut(num_elements(extent), number + 1, native.parts, kCutGrain)};
      if (part.empty()) return Round();  // As for the whole group.
      call.count = std::min(call.count, part.size());
      const ComponentView view =
          views ? views(0, side, position) : ComponentView{1 + side, nullptr};
      Operand component{{view.base, 0}, view.strides ? *view.strides : dense_strides(extent)};
      for (std::int64_t& stride : component.strides) stride *= size_of(dtype);
      Address& address = side == kFrom ? call.input : call.output;
      if (const auto at =
              contiguous_part(extent, component.address, component.strides, dtype, part)) {
        address = *at;
        continue;
      }
      address = {kScratchBase, round_up(staged, kStagingAlignment)};
      staged = address.offset + part.size() * size_of(dtype);
      const Address whole{kScratchBase, address.offset - part.start * size_of(dtype)};
      BoxOp op{extent, {component}, {dense_operand(whole, extent, dtype)}, dtype, dtype};
      if (side == kTo) std::swap(op.sources, op.destinations);
      append_part(std::move(op), part, round[side].ops);
    }
    if (!has_input) call.input = call.output;
    schedule.scratch_bytes = std::max(schedule.scratch_bytes, staged);
    round[0].collective = std::move(call);
    return round;
  };
  for (std::int64_t r = 0; r < native.parts; ++r) schedule.rounds.push_back(make_round(r));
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

Schedule make_schedule(const Plan& plan, const Rank& rank, const ComponentViews& views,
                       const Reach& reach) {
  if (const auto& native = plan.native()) return native_schedule(plan, *native, rank, views);
  Lowering lowering(plan, rank, views, reach);
  Schedule schedule{.lanes = plan.rounds().lanes()};
  for (std::int64_t r = 0; r < plan.rounds().size(); ++r)
    schedule.rounds.push_back(lowering.round(r));
  schedule.scratch_bytes = lowering.scratch_bytes();
  if (schedule.lanes > 1) separate_lanes(schedule);
  return schedule;
}

}  // namespace shardmesh
