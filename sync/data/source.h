#pragma once

#include "shardmesh/sync/data/offers.h"
#include "shardmesh/sync/net/server.h"

namespace shardmesh::sync {

/// Serves a process's offers to Feeds, in the background. It touches their memory only on request,
/// and never waits for a reader while it does.
class Source {
 public:
  /// `tcp` is as for a Server.
  Source(const wire::Place& place, const std::optional<std::string>& tcp);
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source() { offers_.withdraw_all_but(0); }

  Offers& offers() { return offers_; }
  const wire::Address& address() const { return server_.address(); }

 private:
  Offers offers_;
  std::shared_ptr<CachingAllocator> pool_ = std::make_shared<CachingAllocator>();
  Server server_;
};

}  // namespace shardmesh::sync
