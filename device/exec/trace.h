#pragma once

#include <string>
#include <string_view>

#include "shardmesh/device/world.h"
#include "shardmesh/plan/plan.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh {

/// Shows a plan and its runs to profilers and, as SHARDMESH_LOG asks, on standard error: at 1 each
/// new plan in full, and at 2 also a line for each run. Threads may share it.
class Trace {
 public:
  Trace() = default;
  /// Throws InvalidArgument if SHARDMESH_LOG is not a number.
  Trace(const World& world, std::string_view operation, const Plan& plan);

  /// Keep the result until the run has been queued.
  [[nodiscard]] ProfilerRange run() const;

 private:
  std::string label_;
  std::string run_line_;  // Empty unless runs are logged.
};

}  // namespace shardmesh
