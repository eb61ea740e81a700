#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/core/shape.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// The TPU core ids of meshes, and where cores lie in a torus that the user declares. It only
/// describes: nothing runs on a TPU. Threads may share it. Bad input throws InvalidArgument.
class TpuCores {
 public:
  /// `bounds` are the chips along x, y and z, and the cores on a chip. Ids count the cores of a
  /// chip first, then x, y and z.
  void set_topology(const Dims& bounds);
  /// [x, y, z, core] for each id.
  std::vector<Dims> locations_of(const Dims& ids) const;
  Dims ids_at(const std::vector<Dims>& locations) const;

  /// A name is set once, but for the empty one, which is the default for every mesh.
  void set_ids(const std::string& mesh_name, Dims ids);
  Dims ids(const std::string& mesh_name) const;
  /// Keeps the topology.
  void clear_ids();

 private:
  using Bounds = std::array<std::int64_t, 4>;
  Bounds bounds(std::string_view operation) const;

  mutable std::mutex mutex_;
  std::optional<Bounds> bounds_;
  std::map<std::string, Dims> ids_;
};

}  // namespace shardmesh
#pragma GCC visibility pop
