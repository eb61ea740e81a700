#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/layout/layout.h"
#include "shardmesh/notation/context.h"

/// Layouts as JAX's PartitionSpec. JAX only has sizes that divide evenly, so a shape in the context
/// must. Everything here throws InvalidArgument, saying why, for what the other side cannot
/// express.
namespace shardmesh {

struct PartitionSpec {
  /// Only `axes` is set, or the wildcard kAny for UNCONSTRAINED. Trailing ones may be left out.
  std::vector<Split> dims;
  std::vector<std::string> unreduced;  ///< The axes of a pending sum.

  bool operator==(const PartitionSpec&) const = default;
};

PartitionSpec to_jax(const Layout& layout, const NotationContext& context = {});

/// The layout on the context's mesh.
Layout from_jax(const PartitionSpec& spec, const NotationContext& context);

/// As JAX prints it: "P(('x', 'y'), None)".
std::string to_string(const PartitionSpec& spec);

/// Reads the repr of a PartitionSpec or a NamedSharding.
Layout parse_jax(std::string_view text, const NotationContext& context);

/// Reads the repr of a Mesh, or a dict such as "{'x': 2, 'y': 4}".
Mesh parse_jax_mesh(std::string_view text);

}  // namespace shardmesh
