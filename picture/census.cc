#include "shardmesh/picture/census.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/notation/context.h"

namespace shardmesh {

Dims shard_sizes(const Layout& layout, const Dims& shape) {
  layout.check_shape("shard_sizes", shape);
  check_shape("shard_sizes", shape, DType::kUInt8);
  Dims sizes(layout.mesh().num_positions(), 1);
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
    const Partition partition(layout.mesh(), layout.split(d), shape[d]);
    Dims pieces(partition.num_pieces());
    for (std::int64_t k = 0; k < std::ssize(pieces); ++k) pieces[k] = partition.piece_size(k);
    for (std::int64_t p = 0; p < std::ssize(sizes); ++p) sizes[p] *= pieces[partition.piece_of(p)];
  }
  return sizes;
}

Census take_census(const Layout& layout, const Dims& shape) {
  const Dims sizes = shard_sizes(layout, shape);
  Census census{.smallest = *std::min_element(sizes.begin(), sizes.end()),
                .largest = *std::max_element(sizes.begin(), sizes.end()),
                .empty_shards = std::count(sizes.begin(), sizes.end(), 0)};
  if (census.smallest == census.largest) return census;
  double total = 0;
  for (const std::int64_t size : sizes) total += static_cast<double>(size);
  census.imbalance =
      static_cast<double>(census.largest) * static_cast<double>(sizes.size()) / total;
  return census;
}

Dims empty_devices(const Layout& layout, const Dims& shape) {
  const Dims sizes = shard_sizes(layout, shape);
  const Dims numbers = device_numbers(layout.mesh());
  Dims empty;
  for (std::size_t p = 0; p < sizes.size(); ++p) {
    if (sizes[p] == 0) empty.push_back(numbers[p]);
  }
  std::sort(empty.begin(), empty.end());
  return empty;
}

std::vector<MeshAxis> replicating_axes(const Layout& layout) {
  std::vector<MeshAxis> axes = layout.mesh().axes();
  const auto drop = [&](const std::vector<std::string>& names) {
    std::erase_if(axes, [&](const MeshAxis& axis) {
      return std::find(names.begin(), names.end(), axis.name) != names.end();
    });
  };
  for (const Split& split : layout.splits()) drop(split.axes);
  drop(layout.partial().axes);
  return axes;
}

std::vector<Holding> find_element(const Layout& layout, const Dims& shape, const Dims& index) {
  layout.check_shape("find_element", shape);
  if (!std::equal(index.begin(), index.end(), shape.begin(), shape.end(),
                  [](std::int64_t i, std::int64_t size) { return i >= 0 && i < size; })) {
    fail("Index: {} is outside shape {}; give one index for each dimension, counting from 0",
         to_string(index), to_string(shape));
  }
  std::vector<Holding> holdings;
  for (std::int64_t p = 0; p < layout.mesh().num_positions(); ++p) holdings.push_back({p, {}});
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
    const Partition partition(layout.mesh(), layout.split(d), shape[d]);
    const Partition::Spot spot = partition.find(index[d]);
    const Range pieces = partition.twins(spot.segment, spot.piece);
    std::erase_if(holdings, [&](const Holding& holding) {
      const std::int64_t piece = partition.piece_of(holding.position);
      return piece < pieces.start || piece >= pieces.stop;
    });
    for (Holding& holding : holdings) {
      const LocalIndices local(partition, partition.piece_of(holding.position));
      holding.local_index.push_back(local(index[d]));
    }
  }
  return holdings;
}

}  // namespace shardmesh
