#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "shardmesh/layout/layout.h"
#include "shardmesh/runtime/memory.h"

namespace shardmesh {

/// What packing needs to know of a component, dense or sparse.
struct ShardDescription {
  Dims shape;
  DType dtype;
  Memory memory;
};

struct Packing {
  Dims shape;
  DType dtype;
  /// Each component's position and logical device.
  std::vector<std::pair<std::int64_t, std::int32_t>> places;
};

/// Checks that there is one fitting shard for each local device, and finds the shape and dtype
/// where they are left out. Throws InvalidArgument, naming `operation`.
Packing check_shards(std::string_view operation, const std::vector<ShardDescription>& components,
                     const Layout& layout, const std::optional<Dims>& shape,
                     std::optional<DType> dtype);

}  // namespace shardmesh
