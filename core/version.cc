#include "shardmesh/core/version.h"

namespace shardmesh {

std::string_view version() { return SHARDMESH_PROJECT_VERSION; }

}  // namespace shardmesh
