#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardmesh/collectives/operation.h"
#include "shardmesh/device/world.h"

namespace shardmesh::checkpoint {

/// Each member of `operation` sends `message` to the first, which makes one `answer` from them all;
/// every member returns that. It goes by the host's transport, or by NCCL where there is no other.
/// None of these is empty. Any exception fails the job.
std::string consult(const World& world, const OperationPtr& operation, const std::string& message,
                    const std::function<std::string(const std::vector<std::string>&)>& answer);

}  // namespace shardmesh::checkpoint
