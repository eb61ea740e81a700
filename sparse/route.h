#pragma once

#include <string_view>

#include "shardmesh/sparse/entries.h"

namespace shardmesh {

/// The entries that this process's devices hold under `layout`, once each, sorted, with global
/// indices. All the processes of both meshes call it.
Entries fetch_entries(std::string_view operation, const SparseDTensor& tensor, const Layout& layout,
                      Device& device);

/// Gives each local device of `layout` its part of sorted entries with global indices.
SparseDTensor deal_entries(std::string_view operation, const Entries& entries, const Dims& shape,
                           DType dtype, const Layout& layout, Device& device);

}  // namespace shardmesh
