#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include "shardmesh/runtime/caching_allocator.h"

namespace shardmesh {

/// What a Device shares with the transfers that it makes, which may outlive it.
struct Resources {
  std::shared_ptr<CachingAllocator> built_in = std::make_shared<CachingAllocator>();
  std::shared_ptr<Allocator> allocator = built_in;

  std::atomic<std::int64_t> launches{0};
  std::atomic<std::int64_t> bytes_written{0};
  std::atomic<std::int64_t> exchanges{0};
  std::atomic<std::int64_t> native_collectives{0};
  std::atomic<std::int64_t> messages_sent{0};
  std::atomic<std::int64_t> bytes_sent{0};
  std::atomic<std::int64_t> bytes_sent_between_hosts{0};
};

}  // namespace shardmesh
