#pragma once

#include <memory>
#include <optional>

#include "shardmesh/collectives/health/standing.h"
#include "shardmesh/collectives/link.h"
#include "shardmesh/collectives/store.h"

namespace shardmesh::mpi {

struct CommunicatorInfo {
  int rank = 0;
  int size = 0;
};

/// Of a caller's `MPI_Comm`. Throws InvalidArgument or Unavailable.
CommunicatorInfo describe_communicator(void* communicator);

/// The job is the ranks of `borrowed`, or else MPI's world.
/// Starts MPI unless the process has, and checks that it agrees on the rank and size. It is
/// finalised at exit, never before, and only if this started it. Throws Unavailable or Timeout.
void start(int rank, int size, double timeout, std::optional<void*> borrowed);

/// Values are sent to their readers, as ranks of the job, and last as long as the process.
std::shared_ptr<Store> store();

class Link : public HostLink, public Collectives {};

/// For one communicator. Rank 0 of the job is process `first_process`.
std::unique_ptr<Link> make_link(Standing& standing, std::uint64_t session,
                                std::int32_t first_process);

}  // namespace shardmesh::mpi
