#include "shardmesh/device/exec/trace.h"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>

#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

constexpr int kLogPlans = 1;
constexpr int kLogRuns = 2;

/// One write, so that threads and ranks do not mix their lines. A closed stream is no error.
void print(const std::string& text) { std::fputs(text.c_str(), stderr); }

}  // namespace

Trace::Trace(const World& world, std::string_view operation, const Plan& plan)
    : label_(fmt::format("{} {}", operation, plan.summary())) {
  static const int level = environment_count("SHARDMESH_LOG").value_or(0);
  if (level < kLogPlans) return;
  static std::atomic<std::int64_t> num_plans = 0;
  const std::int64_t number = ++num_plans;
  const std::string speaker = world.job() == nullptr
                                  ? "shardmesh"
                                  : "shardmesh " + rank_name(world.job()->topology(), world.self());
  const std::string report = plan.to_string();
  const std::string_view steps = std::string_view(report).substr(report.find('\n'));
  print(fmt::format("{}: plan {}: {}{}\n", speaker, number, label_, steps));
  if (level >= kLogRuns) run_line_ = fmt::format("{}: run {}: {}\n", speaker, number, label_);
}

ProfilerRange Trace::run() const {
  if (!run_line_.empty()) print(run_line_);
  return ProfilerRange(label_);
}

}  // namespace shardmesh
