#pragma once

#include <atomic>

namespace shardmesh {

/// Set by whatever makes calls on threads of its own, to a function that waits for those that the
/// program asked for earlier. So every process communicates in the same order.
inline std::atomic<void (*)()> program_order_waiter{nullptr};

inline void await_program_order() {
  if (const auto wait = program_order_waiter.load()) wait();
}

}  // namespace shardmesh
