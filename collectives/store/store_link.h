#pragma once

#include <memory>

#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/link.h"
#include "shardmesh/collectives/store.h"

namespace shardmesh {

/// Passes host memory through the job's store. It is slow, and serves where nothing else joins
/// two processes: on different hosts, with neither MPI nor Gloo.
std::unique_ptr<HostLink> make_store_link(std::shared_ptr<Monitor> monitor,
                                          std::shared_ptr<Store> store, std::uint64_t session);

}  // namespace shardmesh
