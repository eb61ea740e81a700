#pragma once

#include <cstdint>
#include <vector>
#include "shardmesh/device/exec/queues.h"

namespace shardmesh {

/// NCCL orders the work of one communicator, but can deadlock if that of two starts in different
/// orders on two GPUs, which separate streams allow. So call this before each operation that uses
/// NCCL: on each GPU it then waits for the last one, if that had another `group` and stream.
void follow_other_communicators(const std::vector<std::int32_t>& group, const Queues& queues);

}  // namespace shardmesh
