#pragma once

#include <memory>

#include "shardmesh/collectives/direct/socket.h"
#include "shardmesh/collectives/job_options.h"
#include "shardmesh/collectives/start/handshake.h"
#include "shardmesh/collectives/store/framework_store.h"

namespace shardmesh {

/// What a process knows once all have met, and before it has any link.
struct Membership {
  Topology topology;
  Meeting meeting;               ///< Empty for a lone process.
  std::shared_ptr<Store> store;  ///< Null after a start from a callback, an id or a communicator.
  std::shared_ptr<FrameworkStore> framework_store;  ///< If they met through one.
  direct::Socket listener;                          ///< Where its neighbours knock.
};

/// Finds this process's place, and meets the others. With only an id or a communicator there is no
/// way to meet yet, so each process counts as a host. Throws InvalidArgument, Unavailable or
/// Timeout.
Membership join(const JobOptions& options, bool peer_access);

}  // namespace shardmesh
