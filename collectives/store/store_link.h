#pragma once

#include <memory>

#include "shardmesh/collectives/health/standing.h"
#include "shardmesh/collectives/link.h"
#include "shardmesh/collectives/store/courier.h"

namespace shardmesh {

/// Passes one communicator's host memory through the job's store. It is slow, and serves where
/// nothing else joins two processes: on different hosts, with neither MPI nor Gloo.
std::unique_ptr<HostLink> make_store_link(Standing& standing, Courier& courier,
                                          std::uint64_t session);

}  // namespace shardmesh
