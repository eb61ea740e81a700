#include "shardmesh/device/exec/trace.h"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <map>

#include "shardmesh/collectives/links.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

constexpr int kLogPlans = 1;
constexpr int kLogRuns = 2;

/// One write, so that threads and ranks do not mix their lines. A closed stream is no error.
void print(const std::string& text) { std::fputs(text.c_str(), stderr); }

LinkChoice link_between(const Links& links, const Arrangement& arrangement, const Rank& own,
                        const Rank& peer) {
  const bool on_gpus = own.kind == DeviceKind::kGpu && peer.kind == DeviceKind::kGpu;
  const LinkChoice host = links.explain_host_link(peer.process);
  LinkChoice usual = on_gpus ? links.map().explain_gpu_link(own.process, peer.process) : host;
  const bool flows = own.kind == DeviceKind::kCpu && peer.kind == DeviceKind::kCpu &&
                     links.map().are_neighbours(own.process, peer.process);
  if (flows || (on_gpus && arrangement.crew.contains(peer.process))) return usual;
  const LinkKind used = arrangement.goes_by_nccl(own, peer) ? LinkKind::kNccl
                        : links.map().are_neighbours(own.process, peer.process)
                            ? LinkKind::kSharedMemory
                            : host.kind;
  if (used == usual.kind) return usual;
  return {used, on_gpus ? "no better link joins all of this operation's GPUs"
                        : "this operation has both CPUs and GPUs"};
}

/// A line for each link and reason, with the first few peers that it holds for.
std::string describe_links(const Session& session, const Plan& plan,
                           const Arrangement& arrangement) {
  constexpr std::ptrdiff_t kShown = 4;
  std::map<std::pair<LinkKind, std::string>, std::vector<std::string>> peers;
  for (const Rank& own : plan.ranks()) {
    if (own.process != session.self()) continue;
    for (const Rank& peer : plan.ranks()) {
      if (peer.process == own.process) continue;
      const LinkChoice link = link_between(*session.links(), arrangement, own, peer);
      std::vector<std::string>& names = peers[{link.kind, link.reason}];
      const std::string name = session.name(peer.process);
      if (names.empty() || names.back() != name) names.push_back(name);
    }
  }
  std::string lines;
  for (const auto& [link, names] : peers) {
    const auto end = names.begin() + std::min(kShown, std::ssize(names));
    lines += fmt::format("\n  link to {}{}: {}, because {}", fmt::join(names.begin(), end, ", "),
                         end == names.end() ? "" : fmt::format(" and {} more", names.end() - end),
                         name(link.first), link.second);
  }
  return lines;
}

}  // namespace

Trace::Trace(const Session& session, std::string_view operation, const Plan& asked,
             const Plan& plan, const Arrangement& arrangement)
    : label_(fmt::format("{} {}", operation, asked.summary())) {
  static const int level = environment_count("SHARDMESH_LOG").value_or(0);
  if (level < kLogPlans) return;
  static std::atomic<std::int64_t> num_plans = 0;
  const std::int64_t number = ++num_plans;
  const bool lone = session.links() == nullptr;
  const std::string speaker = lone ? "shardmesh" : "shardmesh " + session.name(session.self());
  heading_ = fmt::format("{}: plan {}: ", speaker, number);
  const std::string report = plan.to_string();
  print(fmt::format("{}{}{}{}\n", heading_, label_, report.substr(report.find('\n')),
                    lone ? "" : describe_links(session, asked, arrangement)));
  if (level >= kLogRuns) run_line_ = fmt::format("{}: run {}: {}\n", speaker, number, label_);
}

void Trace::note(const std::string& text) const {
  if (!heading_.empty()) print(heading_ + text + '\n');
}

ProfilerRange Trace::run() const {
  if (!run_line_.empty()) print(run_line_);
  return ProfilerRange(label_);
}

}  // namespace shardmesh
