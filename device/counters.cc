#include "shardmesh/device/counters.h"

#include <array>

#include "shardmesh/device/exec/resources.h"

namespace shardmesh {
namespace {

constexpr auto kCounters = std::to_array<std::pair<const char*, Counter>>(
    {{"plan_hits", &DeviceStats::plan_hits},
     {"plan_misses", &DeviceStats::plan_misses},
     {"plans_cached", &DeviceStats::plans_cached},
     {"launches", &DeviceStats::launches},
     {"bytes_written", &DeviceStats::bytes_written},
     {"exchanges", &DeviceStats::exchanges},
     {"native_collectives", &DeviceStats::native_collectives},
     {"messages_sent", &DeviceStats::messages_sent},
     {"bytes_sent", &DeviceStats::bytes_sent},
     {"bytes_sent_between_hosts", &DeviceStats::bytes_sent_between_hosts}});

}  // namespace

DeviceStats Resources::stats() {
  DeviceStats stats{.allocator = built_in->stats()};
  for (const auto& [name, counter] : kCounters)
    stats.*counter = std::atomic_ref(counted_.*counter).load(std::memory_order_relaxed);
  return stats;
}

Counters named_counters(const DeviceStats& stats) {
  Counters counters;
  for (const auto& [name, counter] : kCounters) counters.emplace_back(name, stats.*counter);
  counters.insert(counters.end(), {{"allocations", stats.allocator.allocations},
                                   {"system_allocations", stats.allocator.system_allocations},
                                   {"bytes_in_use", stats.allocator.bytes_in_use},
                                   {"peak_bytes_in_use", stats.allocator.peak_bytes_in_use},
                                   {"bytes_cached", stats.allocator.bytes_cached},
                                   {"gpu_mappings", stats.gpu_mappings},
                                   {"store_requests", stats.store_requests}});
  for (const auto& [link, bytes] : stats.bytes_by_link)
    counters.emplace_back("bytes_by_" + link, bytes);
  return counters;
}

}  // namespace shardmesh
