#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "shardmesh/mesh/axis_set.h"
#include "shardmesh/plan/move.h"

#pragma GCC visibility push(default)
namespace shardmesh {

enum class CollectiveKind : std::uint8_t { kAllGather, kReduceScatter, kAllReduce, kBroadcast };

std::string_view name(CollectiveKind kind);

/// A Move that is exactly one of NCCL's or MPI's own collectives, on dense components.
struct NativeCollective {
  CollectiveKind kind;
  /// Positions that differ only on these axes form a group, in this order.
  AxisSet axes;
  std::int64_t root = 0;   ///< For a broadcast.
  std::int64_t parts = 1;  ///< It runs on this many parts of the components, one after the other.
};

/// Requires one device in each process. Reductions qualify only where the library's own keeps
/// float32 precision and leaves replicas bit for bit equal, unless `fast_reductions` is set.
std::optional<NativeCollective> find_native_collective(const Move& move, bool fast_reductions);

}  // namespace shardmesh
#pragma GCC visibility pop
