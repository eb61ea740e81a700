#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "shardmesh/plan/box_op.h"
#include "shardmesh/plan/placement.h"

/// A *pool* is several ranks that can address each other's memory. The planner sees it as one rank,
/// so whatever passes inside it becomes plain box ops.
namespace shardmesh {

/// Moves the slots of each key of `pools` to the rank that it maps to. They stay distinct devices.
Placement pool_ranks(const Placement& placement, const std::map<Rank, Rank>& pools);

/// The part of a pool's ops that one of its GPUs runs. `gpu_of_base` says where each base lies.
///
/// A GPU fetches what its own destinations need. A reduction for several GPUs is cut in equal
/// parts instead, so that each operand is read once.
std::vector<BoxOp> share_out(const std::vector<BoxOp>& ops,
                             std::span<const std::int32_t> gpu_of_base, std::int32_t gpu);

}  // namespace shardmesh
