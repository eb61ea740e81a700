#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/plan/plan.h"
#include "shardmesh/runtime/caching_allocator.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// The streams that GPU work is queued on: none for the default stream, one, or one for each
/// physical GPU by its CUDA number.
using Streams = std::vector<Stream>;

struct RelayoutOptions {
  /// The result's dtype; the default is that of the destination if there is one, or else the
  /// source's.
  std::optional<DType> dtype;
  Streams streams;
  PlanOptions plan;
};

/// What a Device has done in this process.
struct DeviceStats {
  std::int64_t plan_hits = 0;
  std::int64_t plan_misses = 0;
  std::int64_t plans_cached = 0;
  std::int64_t launches = 0;       ///< Kernel launches, and runs of the CPU's box copy.
  std::int64_t bytes_written = 0;  ///< To results.
  std::int64_t exchanges = 0;      ///< Groups of sends and receives.
  std::int64_t native_collectives = 0;
  std::int64_t messages_sent = 0;
  std::int64_t bytes_sent = 0;  ///< To other ranks; native collectives are not counted.
  std::int64_t bytes_sent_between_hosts = 0;
  /// Of the built-in allocator, which serves results and staging memory unless it is replaced.
  AllocatorStats allocator;

  // These are the whole process's, whichever Device did the work.

  /// The bytes sent over each kind of link, by the names that `links()` gives.
  std::map<std::string, std::int64_t> bytes_by_link;
  std::int64_t gpu_mappings = 0;    ///< Other processes' allocations that are mapped here.
  std::int64_t store_requests = 0;  ///< The reads and writes that started the job, and watch it.
};

}  // namespace shardmesh
#pragma GCC visibility pop
