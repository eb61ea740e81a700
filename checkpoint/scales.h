#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "shardmesh/checkpoint/companions.h"

namespace shardmesh::checkpoint {

/// All the scales of some codes, in memory. Threads may share it.
class Scales {
 public:
  /// Reads them. Throws CheckpointError.
  Scales(const Catalog& catalog, const StoredTensor& codes, const Scaling& scaling);

  /// What to plan the reads from: the codes, with an element for each value.
  const StoredTensor& values() const { return tensor_; }
  std::int64_t bytes() const { return std::ssize(values_) * size_of(DType::kFloat32); }
  /// Multiplies the codes of `elements` of a shard with these ranges by their scales. Both pointers
  /// are to the first of those elements, or to its byte.
  void widen(const ShardRanges& shard, Range elements, const char* codes, float* values) const;

 private:
  StoredTensor tensor_;
  std::vector<quantize::Ruler> blocks_;
  Dims strides_;
  std::vector<float> values_;
  std::array<float, 256> by_code_{};
};

}  // namespace shardmesh::checkpoint
