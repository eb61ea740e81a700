#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "shardmesh/device/options.h"

namespace shardmesh {

using Counter = std::int64_t DeviceStats::*;

/// What a Device shares with the transfers that it makes, which may outlive it.
class Resources {
 public:
  void count(Counter counter, std::int64_t amount = 1) {
    std::atomic_ref(counted_.*counter).fetch_add(amount, std::memory_order_relaxed);
  }
  /// What has been counted, and the built-in allocator's figures.
  DeviceStats stats();

  std::shared_ptr<CachingAllocator> built_in = std::make_shared<CachingAllocator>();
  std::shared_ptr<Allocator> allocator = built_in;

 private:
  DeviceStats counted_;
};

}  // namespace shardmesh
