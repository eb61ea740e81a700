#pragma once

#include "shardmesh/device/exec/executable.h"

namespace shardmesh {

/// Runs a compiled executable: in a job, as one call on its communicator. The caller has called
/// `binding.use`.
void run(const Executable& executable, Binding& binding, Resources& resources,
         const Queues& queues);

}  // namespace shardmesh
