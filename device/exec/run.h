#pragma once

#include <functional>

#include "shardmesh/device/exec/executable.h"

namespace shardmesh {

/// Runs an executable once, on the memory that `bind` gives. `bind` is part of the call: no other
/// thread's may overlap it, and if it throws, the peers fail too.
void run(const Executable& executable, const std::function<Binding&()>& bind, Resources& resources,
         const Queues& queues);

}  // namespace shardmesh
