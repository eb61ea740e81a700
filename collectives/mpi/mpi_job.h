#pragma once

#include <memory>

#include "shardmesh/collectives/health/standing.h"
#include "shardmesh/collectives/link.h"
#include "shardmesh/collectives/store.h"

namespace shardmesh::mpi {

/// Starts MPI unless the process has, and checks that it agrees on the rank and size. It is
/// finalised at exit, never before, and only if this started it. Throws Unavailable or Timeout.
void start(int rank, int size, double timeout);

/// Values are sent to their readers, as ranks of MPI's world, and last as long as the process.
std::shared_ptr<Store> store();

class Link : public HostLink, public Collectives {};

/// For one communicator. Rank 0 of MPI's world is process `first_process`.
std::unique_ptr<Link> make_link(Standing& standing, std::uint64_t session,
                                std::int32_t first_process);

}  // namespace shardmesh::mpi
