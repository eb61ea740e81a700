#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"

namespace shardmesh::checkpoint::dcp {

/// A box of a tensor, and where it is stored.
struct Chunk {
  Dims start;
  Dims shape;
  StoredShard shard;
};

/// A tensor as PyTorch lists it.
struct Listed {
  std::string dtype;
  Dims shape;
  std::vector<Chunk> chunks;  ///< Only those with elements. One may be there twice.
  std::string problem;        ///< Why it cannot be read, if so.
};

/// The content of one `.metadata` file, or of each rank's. Errors are InvalidArgument.
struct Metadata {
  /// Files are numbered on from `first_file`, in the order of `files`.
  void add(std::string pickle, std::size_t first_file);

  std::map<std::string, Listed> tensors;
  std::vector<StoredValue> values;
  std::vector<std::string> files;
  std::map<std::string, std::size_t, std::less<>> file_numbers;
};

/// A tensor whose chunks do not make a grid that covers it is foreign, and is blamed on file 0.
StoredTensor to_stored(const std::string& name, Listed listed);

}  // namespace shardmesh::checkpoint::dcp
