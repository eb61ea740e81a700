#pragma once

#include <cstdint>
#include <memory>

#include "shardmesh/collectives/direct/socket.h"
#include "shardmesh/collectives/start/introduction.h"

namespace shardmesh::direct {

/// Tries on this process itself all that sharing memory takes, and says where it is. If that works,
/// `listener` is left listening for neighbours. `wanted` is `JobOptions::direct`.
Locality find_locality(std::optional<bool> wanted, Socket& listener);

/// Memory with no name, in /dev/shm or elsewhere. It ends with the last process that has it.
Descriptor make_segment(std::int64_t bytes);
std::shared_ptr<char> map_segment(const Descriptor& segment, std::int64_t offset,
                                  std::int64_t bytes);

}  // namespace shardmesh::direct
