#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/device/exec/queues.h"

namespace shardmesh {

/// Call this before each operation whose streams wait for other GPUs or processes. On each GPU it
/// then follows the last such operation, if that was on another stream. Without it, two could start
/// in different orders on two GPUs and deadlock, or take each other's signals.
///
/// NCCL orders the work of one communicator itself, so operations with the same `nccl_group` are
/// left alone. It is empty for those that wait for more than NCCL.
void follow_last_operation(const std::vector<std::int32_t>& nccl_group, const Queues& queues);

}  // namespace shardmesh
