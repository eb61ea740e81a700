#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/layout/partition.h"
#include "shardmesh/plan/move.h"

namespace shardmesh {

/// One side of a Move, with each mesh axis in its role.
struct Tiling {
  std::vector<Partition> dims;
  /// Pending on both sides alike, so each coordinate moves as a tensor of its own.
  AxisSet carried;
  /// In a source, the operands to reduce. In a destination, a pending sum or product being
  /// entered: one coordinate gets the value and the others the identity.
  AxisSet pending;
  AxisSet replicas;

  static Tiling of_source(const Move& move);
  static Tiling of_destination(const Move& move);

  /// As `Partition::is_simple`, in every dimension.
  bool is_simple() const;
  /// At least the number of elements in every shard.
  double shard_bound() const;
  /// At least the number of positions that hold one element, for given pending coordinates.
  double holders_bound() const;
};

/// Boundary `k` of `parts` near-equal parts of [0, size), on multiples of `grain`.
constexpr std::int64_t cut(std::int64_t size, std::int64_t k, std::int64_t parts,
                           std::int64_t grain) {
  return k == parts ? size : scale(size, k, parts) / grain * grain;
}

/// Cuts of large ranges fall on multiples of this many elements, which keeps vectors aligned.
inline constexpr std::int64_t kCutGrain = 64;

}  // namespace shardmesh
