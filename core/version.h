#pragma once

#include <string_view>

// The version of these headers. The build and the Python package read it from here.
#define SHARDMESH_VERSION_MAJOR 0
#define SHARDMESH_VERSION_MINOR 1
#define SHARDMESH_VERSION_PATCH 0

/// For comparisons in `#if`: 1.2.3 is 10203.
#define SHARDMESH_VERSION_NUMBER \
  (SHARDMESH_VERSION_MAJOR * 10000 + SHARDMESH_VERSION_MINOR * 100 + SHARDMESH_VERSION_PATCH)

#pragma GCC visibility push(default)
namespace shardmesh {

/// The version of the library that the program runs with, as in "1.2.3".
std::string_view version();

}  // namespace shardmesh
#pragma GCC visibility pop
