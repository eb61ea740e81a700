#include "shardmesh/checkpoint/catalog.h"

#include <algorithm>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {

StoredTensor StoredTensor::whole(std::string name, DType dtype, Dims shape, StoredShard shard) {
  StoredTensor tensor{std::move(name), dtype, std::move(shape)};
  for (const std::int64_t size : tensor.shape) {
    tensor.grid.emplace_back(1);
    if (size > 0) tensor.grid.back()[0].push_back({0, size});
  }
  tensor.shards.push_back(std::move(shard));
  return tensor;
}

ShardRanges StoredTensor::ranges(std::size_t shard) const {
  ShardRanges held(grid.size());
  for (std::size_t d = grid.size(); d-- > 0; shard /= grid[d].size()) {
    held[d] = grid[d][shard % grid[d].size()];
  }
  return held;
}

Dims StoredTensor::shard_shape(std::size_t shard) const {
  Dims sizes(grid.size());
  for (std::size_t d = grid.size(); d-- > 0; shard /= grid[d].size()) {
    for (const Range range : grid[d][shard % grid[d].size()]) sizes[d] += range.size();
  }
  return sizes;
}

std::int64_t StoredTensor::shard_bytes(std::size_t shard) const {
  return num_elements(shard_shape(shard)) * size_of(dtype) / packing;
}

bool StoredTensor::is_tied_to(const StoredTensor& other) const {
  return num_elements(shape) > 0 && !foreign && dtype == other.dtype && shards == other.shards &&
         grid == other.grid;
}

std::string Catalog::path_of(std::size_t file) const { return join_path(folder, files[file].name); }

const StoredTensor* Catalog::find(std::string_view name) const {
  const auto found = std::partition_point(tensors.begin(), tensors.end(),
                                          [&](const StoredTensor& t) { return t.name < name; });
  return found != tensors.end() && found->name == name ? &*found : nullptr;
}

void Catalog::check_readable(const StoredTensor& tensor) const {
  if (!tensor.foreign) return;
  fail<CheckpointError>(
      "cannot use {}: tensor {}: {}; the others can be read if select or a rule skips it",
      quote_path(path_of(tensor.shards[0].file)), quote(tensor.name), tensor.foreign->problem);
}

std::map<std::string, Dims> Catalog::shapes() const {
  std::map<std::string, Dims> by_name;
  for (const StoredTensor& t : tensors) by_name.emplace_hint(by_name.end(), t.name, t.shape);
  return by_name;
}

void Catalog::sort_tensors() {
  std::sort(tensors.begin(), tensors.end(),
            [](const StoredTensor& a, const StoredTensor& b) { return a.name < b.name; });
}

void check_tensor_name(std::string_view operation, std::string_view name) {
  if (name == kMetadataKey || !is_utf8(name) || std::ssize(name) > limits::kTensorNameBytes) {
    fail("{}: a tensor cannot be named {}; use UTF-8 of at most {} bytes, other than '{}'",
         operation, quote(name), limits::kTensorNameBytes, kMetadataKey);
  }
}

DType cast_dtype(std::string_view operation, DType dtype, std::optional<DType> wanted) {
  if (wanted && !is_float(*wanted)) {
    fail("{}: dtype is {}, but only floating-point tensors are cast; give such a dtype, or none",
         operation, name(*wanted));
  }
  return wanted && is_float(dtype) ? *wanted : dtype;
}

}  // namespace shardmesh::checkpoint
