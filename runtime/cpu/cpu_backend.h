#pragma once

#include "shardmesh/runtime/backend.h"

namespace shardmesh {

/// Host memory. Its programs run on the calling thread and the thread pool, and return when done.
Backend& cpu_backend();

}  // namespace shardmesh
