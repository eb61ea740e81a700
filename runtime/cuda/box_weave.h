#pragma once

#include <functional>
#include <span>
#include <vector>

#include "shardmesh/runtime/cuda/box_draft.h"

namespace shardmesh::box {

/// Finds the copies and casts whose rows lie side by side, and turns each such set into a woven
/// job, so that one thread block reads and writes long runs for all of them. Leaves the others in
/// `ops`.
void weave(std::vector<BoxOp>& ops, std::span<void* const> bases,
           const std::function<void(Draft)>& emit);

}  // namespace shardmesh::box
