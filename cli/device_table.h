#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardmesh/cli/console.h"

namespace shardmesh::cli {

/// Prints `heading` and `row(i)` for each i below `count`. Unless `all` is set, a long table shows
/// only its first and last rows.
void print_device_table(const Console& console, const Row& heading, std::int64_t count, bool all,
                        const std::function<Row(std::int64_t)>& row);

/// "x=1,y=3".
std::string describe_location(const Mesh& mesh, std::int64_t position);

}  // namespace shardmesh::cli
