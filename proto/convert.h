#pragma once

#include <string>
#include <string_view>

#include "shardmesh/layout/layout.h"
#include "shardmesh/mesh/mesh.h"

#pragma GCC visibility push(default)
/// Meshes and layouts as the serialized messages of `layout.proto`. Whatever TensorFlow can
/// express has exactly its bytes. The readers throw InvalidArgument.
namespace shardmesh {

std::string to_proto(const Mesh& mesh);
std::string to_proto(const Layout& layout);
Mesh mesh_from_proto(std::string_view bytes);
Layout layout_from_proto(std::string_view bytes);

}  // namespace shardmesh
#pragma GCC visibility pop
