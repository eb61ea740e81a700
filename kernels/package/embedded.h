#pragma once

#include <map>
#include <string_view>

namespace shardmesh::kernels {

/// The files under kernels/package/builtin, by path, which the build compiles into the library.
const std::map<std::string_view, std::string_view>& embedded_files();

}  // namespace shardmesh::kernels
