#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "shardmesh/plan/move.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// The payload that a Move passes between logical devices, whatever route its links take.
struct Traffic {
  std::vector<std::int64_t> bytes_received;  ///< By destination position.
  /// By source position. Relayed bytes count for the device that first held them; a reduced slice
  /// counts for its owner or, if the owner is outside the source mesh, for its first operand.
  std::vector<std::int64_t> bytes_sent;
  std::int64_t bytes_inside_hosts = 0;
  std::int64_t bytes_between_hosts = 0;
  /// By sending and receiving host; pairs with no traffic are left out.
  std::map<std::pair<std::int32_t, std::int32_t>, std::int64_t> by_hosts;

  std::int64_t total_bytes() const { return bytes_inside_hosts + bytes_between_hosts; }
};

/// Covers the whole of both meshes, so it takes time in proportion to all devices' transfers.
Traffic count_traffic(const Move& move);

}  // namespace shardmesh
#pragma GCC visibility pop
