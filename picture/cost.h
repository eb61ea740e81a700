#pragma once

#include <cstdint>
#include <optional>

#include "shardmesh/plan/traffic.h"

/// What a Move costs, for people to read. All figures are bytes unless named otherwise.
namespace shardmesh {

/// By destination position: the part of its new shard that the device does not hold already.
/// Worked out from the two layouts alone. Nothing where a reduction is pending.
std::optional<Dims> least_bytes_received(const Move& move);

/// The most that one device holds of the old and the new tensor together, without scratch.
std::int64_t most_resident_bytes(const Move& move);

/// Bytes per second, in each direction.
struct LinkSpeeds {
  std::int64_t device = 0;  ///< Of each device's link to all others.
  std::int64_t host = 0;    ///< Of each host's link to all others.
};

/// The seconds that the busiest link of each kind needs. Latency and local copies are left out.
struct TimeEstimate {
  double device_seconds = 0;
  double host_seconds = 0;
};

TimeEstimate estimate_time(const Traffic& traffic, const LinkSpeeds& speeds);

}  // namespace shardmesh
