#pragma once

#include <string>
#include <vector>

#include "shardmesh/checkpoint/calls.pb.h"
#include "shardmesh/checkpoint/save/claims.h"

namespace shardmesh::checkpoint {

/// The leader's part of `agree`, given each member's Claims. It also sets the agreement's ties and
/// values. Throws Disagreement if a tensor would not be whole.
calls::Verdict judge(const Team& team, std::vector<std::string> claims, Agreement& agreement);

}  // namespace shardmesh::checkpoint
