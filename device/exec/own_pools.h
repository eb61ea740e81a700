#pragma once

#include <optional>
#include <span>

#include "shardmesh/device/exec/component_index.h"
#include "shardmesh/device/exec/steps.h"

/// Direct links between the GPUs of one process, which `set_peer_access` asks for.
namespace shardmesh {

/// Whether that is set, and peer access covers all of a call's memory. It covers only cudaMalloc's.
bool may_pool_own_gpus(const Session& session, std::span<const Request> requests,
                       const Resources& resources);

/// If all the plan's ranks are GPUs of this process that can reach each other, lets them, and makes
/// them one of the arrangement's pools.
std::optional<Pool> pool_own_gpus(const Session& session, const Plan& plan,
                                  const ComponentIndex& components, Arrangement& arrangement);

/// Likewise for this process's host memory and one of its GPUs, if those are all the plan's ranks,
/// and the `bytes` that it writes are worth a Ferry.
std::optional<Pool> pool_across_bus(const Session& session, const Plan& plan, std::int64_t bytes,
                                    const ComponentIndex& components, Arrangement& arrangement);

}  // namespace shardmesh
