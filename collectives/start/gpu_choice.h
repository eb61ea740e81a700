#pragma once

#include <vector>

#include "shardmesh/collectives/start/introduction.h"
#include "shardmesh/collectives/start/launcher.h"
#include "shardmesh/plan/placement.h"

namespace shardmesh {

/// The ordinal of each process's GPU, among those that it sees itself.
///
/// It is the one that the process asked for, or else its place among its own job's processes on its
/// host, modulo its GPUs. That place is the launcher's local rank, unless one of those processes
/// has none or two have the same, as children that inherit their parent's do.
std::vector<int> choose_gpus(const Topology& topology, const std::vector<Introduction>& members);

/// For a process that must choose before it can meet the others, and so knows no hosts. Without a
/// local rank, the job's ranks take the GPUs in turn.
int choose_gpu_alone(std::optional<int> wanted, const LaunchFacts& launch, int num_gpus);

}  // namespace shardmesh
