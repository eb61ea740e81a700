#pragma once

#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/file.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"

/// What the formats share of `Catalog::open`.
namespace shardmesh::checkpoint {

/// Returns `read(file)`, and turns a fault that it finds into a CheckpointError naming the file.
template <class Read>
auto read_from(const std::string& path, Read read) {
  try {
    return read(File::open(path));
  } catch (const InvalidArgument& error) {
    fail<CheckpointError>("cannot use {}: {}", quote_path(path), error.what());
  }
}

/// All of it. Throws InvalidArgument if it is too long for an index.
std::string read_index_file(const File& file);

struct PlacedHeader {
  Header header;
  std::int64_t data_offset;  ///< In the file.
  std::uint32_t checksum;
};

/// Of the safetensors content that runs from `start` to the file's end. Throws InvalidArgument.
PlacedHeader read_header(const File& file, std::int64_t start = 0);

/// Adds a plain file and its metadata to the catalog, and returns its tensors.
std::vector<StoredTensor> add_file(Catalog& catalog, const std::string& name);

}  // namespace shardmesh::checkpoint
