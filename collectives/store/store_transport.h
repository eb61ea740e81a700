#pragma once

#include <memory>

#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/store.h"
#include "shardmesh/collectives/transport.h"

namespace shardmesh {

/// Passes host memory through the job's store. It is slow, and serves where MPI does not join the
/// processes: under torchrun, or between jobs launched apart.
std::unique_ptr<Transport> make_store_transport(std::shared_ptr<Monitor> monitor,
                                                std::shared_ptr<Store> store,
                                                std::uint64_t session);

}  // namespace shardmesh
