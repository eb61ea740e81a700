// Stands in for the MPI link in a build without Open MPI's headers.

#include "shardmesh/collectives/library_info.h"
#include "shardmesh/collectives/mpi/mpi_job.h"
#include "shardmesh/core/error.h"

namespace shardmesh {

LibraryInfo mpi_info() {
  return {.problem =
              "shardmesh was built without MPI; install Open MPI's headers (libopenmpi-dev on "
              "Debian) and build it again, or give initialize a shared directory"};
}

namespace mpi {

CommunicatorInfo describe_communicator(void* /*communicator*/) {
  throw Unavailable(mpi_info().problem);
}

void start(int /*rank*/, int /*size*/, double /*timeout*/, std::optional<void*> /*borrowed*/) {
  throw Unavailable(mpi_info().problem);
}

std::shared_ptr<Store> store() { throw Unavailable(mpi_info().problem); }

std::unique_ptr<Link> make_link(Standing& /*standing*/, std::uint64_t /*session*/,
                                std::int32_t /*first_process*/) {
  throw Unavailable(mpi_info().problem);
}

}  // namespace mpi
}  // namespace shardmesh
