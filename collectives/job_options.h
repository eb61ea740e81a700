#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/collectives/store.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// How processes find each other. Under torchrun, mpirun and Slurm the defaults are enough.
struct JobOptions {
  /// Seconds that any one wait may take.
  double timeout = 300;
  /// This process's place in its own job. Unset, they come from the launcher.
  std::optional<int> rank;
  std::optional<int> size;

  // At most one of the next five. With none, the launcher decides.

  /// One that all processes share.
  std::string directory;
  std::shared_ptr<Store> store;
  /// Gives every process's bytes, in order. It is called only during start-up.
  std::function<std::vector<std::string>(const std::string&)> all_gather;
  /// What `unique_id()` gave in one of the processes.
  std::string unique_id;
  /// An `ncclComm_t` that stays the caller's: it is never aborted or destroyed.
  void* nccl_communicator = nullptr;

  /// Asked for a store under torchrun, when none of the above is given.
  std::function<std::shared_ptr<Store>()> launcher_store;

  /// To join jobs that were launched apart: this one's name, and the size of each.
  std::string job;
  std::map<std::string, int> jobs;

  /// Processes with the same host name count as one host. The default is the machine's name.
  std::string host;
  /// The physical GPU of this process. The default is its rank among its own job's processes on
  /// the host, modulo the GPUs.
  std::optional<int> gpu;
  /// Whether processes of one host share memory. The default is SHARDMESH_DIRECT, or else true.
  std::optional<bool> direct;
  /// Seconds that a peer, or the store, may be silent before it counts as lost. The default is
  /// `timeout`.
  std::optional<double> liveness;

  /// An `MPI_Comm` of Open MPI whose ranks are this job, in place of MPI_COMM_WORLD. It gives the
  /// rank and size. The library works on a duplicate, so the caller may go on using it, or free it.
  std::optional<void*> mpi_communicator;
};

}  // namespace shardmesh
#pragma GCC visibility pop
