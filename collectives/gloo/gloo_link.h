#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "shardmesh/collectives/gloo/gloo_store.h"
#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/link.h"

namespace shardmesh {

/// A Gloo group for each communicator that sends host memory between hosts, made at its first call.
class GlooLinks {
 public:
  /// Takes this member's problem, which may be empty, and returns any member's.
  using Vote = std::function<std::string(const std::string&)>;

  GlooLinks(std::shared_ptr<Monitor> monitor, std::shared_ptr<GlooStore> store,
            std::uint64_t session);

  /// All `members` call this. Null if one of them could not connect.
  HostLink* among(const std::vector<std::int32_t>& members, const Vote& vote);
  /// Why the last group that could not connect did not. Any thread may call this.
  std::string problem() const;
  void leave();

 private:
  std::shared_ptr<Monitor> monitor_;
  std::shared_ptr<GlooStore> store_;
  std::uint64_t session_;
  std::map<std::vector<std::int32_t>, std::unique_ptr<HostLink>> groups_;
  mutable std::mutex mutex_;
  std::string problem_;
};

}  // namespace shardmesh
