#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardmesh/collectives/direct/socket.h"
#include "shardmesh/plan/placement.h"

namespace shardmesh {

/// A second way to meet for processes that share only an NCCL id, which works if all are on one
/// host. NCCL itself refuses them when two share a GPU.
class RollCall {
 public:
  /// Make it before NCCL starts, so that process 0 is listening by the time that NCCL has failed.
  RollCall(const std::string& id, const Topology& topology);

  /// As `JobOptions::all_gather`. Throws CommunicationError if some process is not on this host.
  std::vector<std::string> all_gather(const std::string& bytes) const;

 private:
  std::string name_;
  std::string password_;
  std::int32_t self_;
  std::size_t size_;
  direct::Socket listener_;
};

}  // namespace shardmesh
