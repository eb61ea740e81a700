#include "shardmesh/plan/tiling.h"

#include <algorithm>
#include "shardmesh/core/contains.h"

namespace shardmesh {
namespace {

/// In the source mesh's order, which both sides use to number them.
std::vector<std::string> carried_axes(const Move& move) {
  const Layout& from = move.from.layout;
  const Layout& to = move.to.layout;
  std::vector<std::string> carried;
  if (from.partial().reduction != to.partial().reduction) return carried;
  for (const std::string& axis : from.partial().axes) {
    if (contains(to.partial().axes, axis) &&
        from.mesh().dim_size(axis) == to.mesh().dim_size(axis)) {
      carried.push_back(axis);
    }
  }
  return carried;
}

Tiling tile(const Move& move, const Layout& layout, const Dims& shape, bool pending_replicates) {
  const Mesh& mesh = layout.mesh();
  std::vector<std::string> used = carried_axes(move);
  Tiling tiling{.carried = AxisSet(mesh, used)};
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
    const Split& split = layout.split(d);
    tiling.dims.emplace_back(mesh, split, shape[d]);
    used.insert(used.end(), split.axes.begin(), split.axes.end());
  }
  for (int axis = 0; axis < std::ssize(mesh.axes()); ++axis) {
    const std::string& name = mesh.axes()[axis].name;
    if (contains(used, name)) continue;
    const bool pending = !pending_replicates && contains(layout.partial().axes, name);
    (pending ? tiling.pending : tiling.replicas).add(mesh, axis);
  }
  return tiling;
}

}  // namespace

Tiling Tiling::of_source(const Move& move) {
  return tile(move, move.from.layout, move.shape, false);
}

Tiling Tiling::of_destination(const Move& move) {
  return tile(move, move.to.layout, move.to_shape(),
              !enters_with_identity(move.to.layout.partial().reduction));
}

bool Tiling::is_simple() const { return std::ranges::all_of(dims, &Partition::is_simple); }

double Tiling::shard_bound() const {
  double elements = 1;
  for (const Partition& dim : dims) elements *= static_cast<double>(dim.size_bound());
  return elements;
}

double Tiling::holders_bound() const {
  auto holders = static_cast<double>(replicas.size());
  for (const Partition& dim : dims) {
    std::int64_t most = 1;
    // The first block has the most twins.
    for (std::int64_t s = 0; s < dim.num_segments(); ++s) {
      most = std::max(most, dim.twins(s, 0).size());
    }
    holders *= static_cast<double>(most);
  }
  return holders;
}

}  // namespace shardmesh
