#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "shardmesh/device/options.h"

#pragma GCC visibility push(default)
namespace shardmesh {

using Counters = std::vector<std::pair<std::string, std::int64_t>>;

/// Each field under its own name.
Counters named_counters(const DeviceStats& stats);

}  // namespace shardmesh
#pragma GCC visibility pop
