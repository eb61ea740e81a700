#pragma once

#include <functional>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/team.h"

namespace shardmesh::checkpoint {

/// The team's steps of a load. The first runs `prepare`, which may set the catalog, and gives the
/// destinations of stored tensors, none of them quantised. The others fill those.
void read_together(Team& team, const Catalog& catalog, const CheckpointOptions& options,
                   const std::function<NamedViews()>& prepare);

}  // namespace shardmesh::checkpoint
