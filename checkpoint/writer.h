#pragma once

#include <functional>
#include <span>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/work.h"

namespace shardmesh::checkpoint {

/// A range of the bytes of one shard that is being written.
struct Window {
  std::size_t tensor;
  std::size_t shard;
  Range bytes;
  std::int64_t place;          ///< Where it would go in a buffer for its whole batch; aligned.
  const char* data = nullptr;  ///< In host memory.
};

/// Waits for data that is on its way.
using Arrival = std::function<void()>;
/// Sets the data of a batch of windows, which would take `buffer_bytes`, at most kStagedBytes. It
/// must stay until the next batch is fetched. If it is still on its way, the result waits for it,
/// and it must stay for one batch more.
using Fetch = std::function<Arrival(std::span<Window> batch, std::int64_t buffer_bytes)>;

/// The data in the given files of a catalog, in bytes.
std::int64_t bytes_in_files(const Catalog& catalog, const std::vector<std::size_t>& files);

/// Creates the given files of a catalog, whose shards have only been assigned to files, and fills
/// in the rest of what it says of them. They are on the disk on return, and removed on failure.
void write_files(Catalog& catalog, const std::vector<std::size_t>& files, const Fetch& fetch,
                 const Advance& advance);

}  // namespace shardmesh::checkpoint
