#pragma once

#include <atomic>

namespace shardmesh {

/// Set by whatever makes calls on threads of its own, to a function that waits for those that the
/// program asked for earlier. So every process communicates in the same order.
inline std::atomic<void (*)()> program_order_waiter{nullptr};

inline void await_program_order() {
  if (const auto wait = program_order_waiter.load()) wait();
}

/// Set likewise, to a function that waits for calls in channels of the library's own. A session
/// does not start or end before they are done.
inline std::atomic<void (*)()> background_waiter{nullptr};

inline void await_background_calls() {
  if (const auto wait = background_waiter.load()) wait();
}

}  // namespace shardmesh
