#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/plan/box_op.h"

/// Ops between the host's memory and a GPU's cross the bus in *trips*. Each end has a *berth*, a
/// small buffer, and the bus carries only long runs. Boxes that lie side by side on the host cross
/// together, so it is the GPU that cuts them apart or joins them.
namespace shardmesh {

enum class Bound : std::uint8_t { kForGpu, kForHost };

/// In all its addresses, kScratchBase is the berth of that end.
struct Trip {
  /// Bytes that are contiguous at both ends.
  struct Run {
    Address host;
    Address gpu;
    std::int64_t bytes;
    std::int64_t place;  ///< What is kept for it in each berth, whether or not it lies there.
  };

  std::vector<Run> runs;
  /// Between the berth and the tensors: before the runs where they start, and after where they end.
  std::vector<BoxOp> on_host;
  std::vector<BoxOp> on_gpu;
  std::int64_t bytes = 0;  ///< Of each berth.
};

/// Trips that together do what `ops` do. Sums and casts happen where they save the bus most.
/// One long and contiguous copy needs no ops, and no berth on the GPU. `berth_bytes` is a multiple
/// of kStagingAlignment.
std::vector<Trip> cut_into_trips(std::vector<BoxOp> ops, Bound bound, std::int64_t berth_bytes);

}  // namespace shardmesh
