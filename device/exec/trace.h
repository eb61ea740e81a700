#pragma once

#include <string>
#include <string_view>

#include "shardmesh/collectives/link_map.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/plan/plan.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh {

/// Shows a plan and its runs to profilers and, as SHARDMESH_LOG asks, on standard error: at 1 each
/// new plan in full, with its links, and at 2 also a line for each run. Threads may share it.
class Trace {
 public:
  Trace() = default;
  /// `plan` is `asked` as it runs. Throws InvalidArgument if SHARDMESH_LOG is not a number.
  Trace(const Session& session, std::string_view operation, const Plan& asked, const Plan& plan,
        const Arrangement& arrangement);

  /// Logs what a run has found out about the plan.
  void note(const std::string& text) const;
  /// Keep the result until the run has been queued.
  [[nodiscard]] ProfilerRange run() const;

 private:
  std::string label_;
  std::string heading_;   // Empty unless plans are logged.
  std::string run_line_;  // Empty unless runs are logged.
};

}  // namespace shardmesh
