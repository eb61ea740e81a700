#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "shardmesh/layout/layout.h"
#include "shardmesh/layout/partition.h"

namespace shardmesh {

/// Finds where single elements lie in a layout. It remembers its answers, so threads may not
/// share it.
class Locator {
 public:
  /// `shape` fits `layout`.
  Locator(const Layout& layout, const Dims& shape);

  /// Numbers the *cell* of a global index. The same positions hold all the elements of a cell.
  std::int64_t cell(std::span<const std::int64_t> index);
  /// The positions that hold the last cell, among those at coordinate 0 on the pending axes.
  Dims holders() const;
  /// What a position's coordinates on the pending axes add to it.
  std::int64_t pending_offset(std::int64_t position) const;
  /// The last index, within the shard of one of its holders.
  void to_local(std::span<const std::int64_t> index, std::int64_t position, Dims& local) const;

 private:
  struct Run : Partition::Spot {
    std::int64_t position = 0;  // What the piece adds to one.
  };
  struct Dim {
    Partition partition;
    Run run{};                                            // That of the last index.
    std::map<std::int64_t, Run> seen;                     // By the end of the range.
    mutable std::map<std::int64_t, LocalIndices> locals;  // By piece.

    void move_to(std::int64_t index);
  };

  std::vector<Dim> dims_;
  AxisSet replicas_;
  AxisSet pending_;
  std::int64_t cell_ = 0;
};

/// Turns the indices of one shard into global ones.
class ShardOrigin {
 public:
  explicit ShardOrigin(ShardRanges ranges);
  void to_global(std::span<const std::int64_t> local, Dims& global) const;

 private:
  ShardRanges ranges_;
  std::vector<Dims> local_stops_;
};

}  // namespace shardmesh
