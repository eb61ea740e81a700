#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/core/shape.h"
#include "shardmesh/device/dtensor.h"

#pragma GCC visibility push(default)
namespace shardmesh::kernels {

/// What one device holds of one tensor, without its address.
struct ShardView {
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;  ///< In elements.
  Dims global_shape;
  ShardRanges ranges;
  bool aligned = true;  ///< Whether its address is a multiple of 16.

  /// A whole, dense, aligned array. Throws InvalidArgument.
  static ShardView whole(const Dims& shape, DType dtype);
  static ShardView of(const DTensorForm& form, std::size_t component);

  std::int64_t size() const { return num_elements(shape); }
  /// From its first element to the end of its last.
  std::int64_t span_bytes() const;
  /// The global index of its first element along a dimension; 0 if it has none. Throws
  /// InvalidArgument if it holds several ranges, which an offset cannot describe.
  std::int64_t offset(std::size_t dim) const;
};

/// One device's share of a launch.
struct Shard {
  std::vector<ShardView> tensors;
  std::int64_t position = 0;
  std::uint32_t compute_capability = 0;
};

}  // namespace shardmesh::kernels
#pragma GCC visibility pop
