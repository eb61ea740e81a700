#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/mesh/mesh.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// Some of a mesh's axes, numbered together in row-major order. A value; threads may read one.
class AxisSet {
 public:
  struct Axis {
    std::int64_t size;
    std::int64_t stride;  ///< In positions.
  };

  AxisSet() = default;
  /// The named axes, major to minor. Throws InvalidArgument if the mesh lacks one.
  AxisSet(const Mesh& mesh, const std::vector<std::string>& names);

  /// Adds an axis as the most minor one.
  void add(const Mesh& mesh, int axis);

  const std::vector<Axis>& axes() const { return axes_; }
  std::int64_t size() const { return size_; }
  /// The number of a position's coordinates on these axes.
  std::int64_t index_of(std::int64_t position) const;
  /// What the coordinates numbered `index` add to a position.
  std::int64_t offset_of(std::int64_t index) const;

 private:
  std::vector<Axis> axes_;
  std::int64_t size_ = 1;
};

}  // namespace shardmesh
#pragma GCC visibility pop
