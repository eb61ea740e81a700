#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/layout/layout.h"

namespace shardmesh {

/// How evenly a layout spreads a tensor. Sizes are in elements.
struct Census {
  std::int64_t smallest = 0;
  std::int64_t largest = 0;
  std::int64_t empty_shards = 0;
  double imbalance = 1;  ///< The largest shard over the mean.
};

Census take_census(const Layout& layout, const Dims& shape);

/// The elements in the shard at each position.
Dims shard_sizes(const Layout& layout, const Dims& shape);

/// The `device_numbers` of those whose shard is empty, ascending.
Dims empty_devices(const Layout& layout, const Dims& shape);

/// The mesh axes that neither split nor reduce.
std::vector<MeshAxis> replicating_axes(const Layout& layout);

/// One device's copy of an element, or under a pending reduction one operand of it.
struct Holding {
  std::int64_t position;
  Dims local_index;
};

/// By position. Throws InvalidArgument for an index outside the shape.
std::vector<Holding> find_element(const Layout& layout, const Dims& shape, const Dims& index);

}  // namespace shardmesh
