#pragma once

#include <optional>
#include <string>

#include "shardmesh/collectives/job_options.h"

namespace shardmesh {

/// What the options and the launcher's environment say about this process.
struct LaunchFacts {
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank;
  bool under_mpi = false;       ///< MPI joins the ranks of this job.
  bool under_torch = false;     ///< torch.distributed's variables are set.
  std::string directory;        ///< From the options, or SHARDMESH_DIRECTORY.
  std::string slurm_directory;  ///< One for this step, in the folder that it was submitted from.
};

/// Throws InvalidArgument if the variables are incomplete or contradict each other.
LaunchFacts detect_launch(const JobOptions& options);

}  // namespace shardmesh
