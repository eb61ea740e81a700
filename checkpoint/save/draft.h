#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/plan/placement.h"

namespace shardmesh::checkpoint {

/// The layout that a tensor is saved from. It has no pending reduction. The index lists every
/// range, so a cyclic split of very many blocks becomes a plain one.
Layout stored_layout(const Layout& layout, const Dims& shape);

/// A tensor to be saved. It is taken to have been moved to its `stored_layout`.
struct Placed {
  std::string name;
  DType dtype;
  Dims shape;
  Layout layout;
  Placement placement;
};

/// A process, and a device's place among that process's devices in a mesh.
using Writer = std::pair<std::int32_t, std::int32_t>;

/// Who writes what. Every element goes in one file, whatever the replicas; a file has the shards of
/// one device. What it says of a mesh's tensors depends on them alone, so that mesh's processes
/// agree without talking.
struct Draft {
  /// `tensors` are sorted by name. Replicas take turns, unless `from_first_replica`.
  explicit Draft(const std::vector<Placed>& tensors, bool from_first_replica = false);

  /// Gives the files their folder, and names that differ among the ascending `members`.
  void place_in(const std::string& folder, std::string_view generation,
                const std::vector<std::int32_t>& members = {0});
  std::vector<std::size_t> files_of(std::int32_t process) const;

  Catalog catalog;
  std::vector<Dims> positions;  ///< Where each shard of each tensor comes from.
  std::vector<Writer> writers;  ///< By file.
};

/// A number for `shard_name` that none of the catalog's files has.
std::size_t next_file_number(const Catalog& catalog);

/// Adds a name for each tensor that is stored under another: pairs of that name and the other.
void add_ties(Catalog& catalog, const std::vector<std::pair<std::string, std::string>>& ties);

}  // namespace shardmesh::checkpoint
