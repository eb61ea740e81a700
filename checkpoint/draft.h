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

/// Who writes what. Every element goes in one file, whatever the replicas; a file has the shards of
/// one device. All processes derive the same draft without talking.
struct Draft {
  /// `tensors` are sorted by name.
  explicit Draft(const std::vector<Placed>& tensors);

  /// Gives the files their folder and names.
  void place_in(const std::string& folder, std::string_view generation);
  std::vector<std::size_t> files_of(std::int32_t process) const;

  Catalog catalog;
  std::vector<Dims> positions;        ///< Where each shard of each tensor comes from.
  std::vector<std::int32_t> writers;  ///< The process of each file.
};

}  // namespace shardmesh::checkpoint
