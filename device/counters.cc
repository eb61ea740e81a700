#include "shardmesh/device/counters.h"

namespace shardmesh {

Counters named_counters(const DeviceStats& stats) {
  Counters counters = {{"plan_hits", stats.plan_hits},
                       {"plan_misses", stats.plan_misses},
                       {"plans_cached", stats.plans_cached},
                       {"launches", stats.launches},
                       {"bytes_written", stats.bytes_written},
                       {"exchanges", stats.exchanges},
                       {"native_collectives", stats.native_collectives},
                       {"messages_sent", stats.messages_sent},
                       {"bytes_sent", stats.bytes_sent},
                       {"bytes_sent_between_hosts", stats.bytes_sent_between_hosts},
                       {"allocations", stats.allocator.allocations},
                       {"system_allocations", stats.allocator.system_allocations},
                       {"bytes_in_use", stats.allocator.bytes_in_use},
                       {"peak_bytes_in_use", stats.allocator.peak_bytes_in_use},
                       {"bytes_cached", stats.allocator.bytes_cached},
                       {"gpu_mappings", stats.gpu_mappings},
                       {"store_requests", stats.store_requests}};
  for (const auto& [link, bytes] : stats.bytes_by_link)
    counters.emplace_back("bytes_by_" + link, bytes);
  return counters;
}

}  // namespace shardmesh
