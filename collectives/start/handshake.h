#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardmesh/collectives/start/introduction.h"
#include "shardmesh/collectives/store.h"
#include "shardmesh/plan/placement.h"

namespace shardmesh {

struct Meeting {
  std::uint64_t session = 0;          ///< New at each start, and the same in every process.
  std::vector<Introduction> members;  ///< By process.
  std::int64_t store_requests = 0;    ///< That this process made for it.
};

/// Returns when every process of `topology` is known to be alive and to expect the same jobs.
/// Values that an earlier run left in the store do not count. Throws Timeout, naming the missing,
/// at the deadline or once `given_up` is set.
///
/// The first process posts a *roll*, which each other answers; then it posts all the answers. So
/// only its own requests grow with the job.
Meeting meet(Store& store, const Topology& topology, const Introduction& self, double timeout,
             const std::atomic<bool>& given_up);

/// Likewise, through the caller's own all-gather.
Meeting meet(const std::function<std::vector<std::string>(const std::string&)>& all_gather,
             const Topology& topology, const Introduction& self);

}  // namespace shardmesh
