#include "shardmesh/collectives/health/failure.h"

#include <fmt/format.h>

#include "shardmesh/core/error.h"

namespace shardmesh {

std::string rank_name(const Topology& topology, std::int32_t process) {
  const Client& client = topology.clients.at(process);
  if (topology.clients.front().job == topology.clients.back().job) {
    return fmt::format("rank {}", client.task);
  }
  return fmt::format("rank {} of job '{}'", client.task, client.job);
}

void Failure::raise() const {
  const std::string text =
      message + ". Calls among these ranks fail until shutdown() then initialize()";
  if (kind == Kind::kTimeout) throw Timeout(text);
  if (kind == Kind::kDisagreement) throw Disagreement(text);
  throw CommunicationError(text);
}

std::string describe_silence(const Topology& topology, std::int32_t process, double seconds) {
  return fmt::format("{} has been silent for {:.1f} s (killed, frozen or cut off)",
                     rank_name(topology, process), seconds);
}

}  // namespace shardmesh
