#pragma once

#include <cstdint>
#include <memory>

#include "shardmesh/collectives/health/standing.h"
#include "shardmesh/collectives/link.h"
#include "shardmesh/collectives/store/framework_store.h"

namespace shardmesh {

/// Makes a Gloo group of a communicator's members, all of which call this. Null, with `problem`
/// set, if this one could not connect.
std::unique_ptr<HostLink> connect_gloo(Standing& standing,
                                       const std::shared_ptr<FrameworkStore>& store,
                                       std::uint64_t session, std::string& problem);

}  // namespace shardmesh
