// The members of Plan that describe it.

#include <algorithm>
#include <array>
#include <map>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/plan/lowering.h"

namespace shardmesh {
namespace {

std::string count_of(std::int64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

/// One stage's work, summed over ranks and rounds.
struct StageTotals {
  std::int64_t copies = 0;
  std::int64_t reductions = 0;
  std::int64_t fills = 0;
  std::int64_t messages = 0;
  std::int64_t bytes = 0;

  void add(const Stage& stage) {
    for (const BoxOp& op : stage.ops) {
      ++(op.sources.empty() ? fills : op.sources.size() == 1 ? copies : reductions);
    }
    for (const Message& send : stage.sends) {
      ++messages;
      bytes += send.bytes;
    }
  }

  void describe(std::vector<std::string>& steps) const {
    std::vector<std::string> work;
    if (copies > 0) work.push_back("copy " + count_of(copies, "box", "boxes"));
    if (reductions > 0) work.push_back("reduce " + count_of(reductions, "box", "boxes"));
    if (fills > 0) work.push_back("fill " + count_of(fills, "box", "boxes"));
    if (!work.empty()) steps.push_back(fmt::format("{}", fmt::join(work, ", ")));
    if (messages > 0) {
      steps.push_back(fmt::format("exchange {} in {}", format_bytes(bytes),
                                  count_of(messages, "message", "messages")));
    }
  }
};

}  // namespace

std::string Plan::summary() const {
  std::string out = num_tensors() == 0 ? "no tensors" : move(0).summary();
  if (num_tensors() > 1) out += fmt::format(" and {} more", num_tensors() - 1);
  if (options_.max_scratch) out += fmt::format(", max_scratch={}", *options_.max_scratch);
  if (!options_.native_collectives) out += ", no native collectives";
  if (options_.fast_reductions) out += ", fast reductions";
  return out;
}

Traffic Plan::total_traffic() const {
  Dims uses(moves_.size());
  for (const std::size_t index : move_index_) ++uses[index];
  Traffic total;
  std::array<std::map<std::uint64_t, std::size_t>, 2> starts;  // By the hash of a placement.
  for (std::size_t m = 0; m < moves_.size(); ++m) {
    const Move& move = moves_[m];
    const Traffic counted = count_traffic(move);
    const auto add = [&](SideIndex side, const Side& end, const Dims& bytes, Dims& sums) {
      const auto [start, added] = starts[side].try_emplace(end.placement.hash(), sums.size());
      if (added) sums.resize(sums.size() + bytes.size());
      for (std::size_t p = 0; p < bytes.size(); ++p) sums[start->second + p] += uses[m] * bytes[p];
    };
    if (!move.fills()) add(kFrom, move.from, counted.bytes_sent, total.bytes_sent);
    add(kTo, move.to, counted.bytes_received, total.bytes_received);
    total.bytes_inside_hosts += uses[m] * counted.bytes_inside_hosts;
    total.bytes_between_hosts += uses[m] * counted.bytes_between_hosts;
    for (const auto& [hosts, bytes] : counted.by_hosts) total.by_hosts[hosts] += uses[m] * bytes;
  }
  return total;
}

Plan::Survey Plan::survey() const {
  Survey result;
  std::vector<StageTotals> totals;
  const auto add = [&](const Round& round) {
    totals.resize(std::max(totals.size(), round.size()));
    for (std::size_t s = 0; s < round.size(); ++s) totals[s].add(round[s]);
  };
  for (const Rank& rank : ranks_) {
    if (rounds_.are_slight()) {
      const ComponentViews dense;
      const Reach reach;
      Lowering lowering(*this, rank, dense, reach);
      for (std::int64_t r = 0; r < rounds_.size(); ++r) add(lowering.round(r));
      result.scratch_bytes = std::max(result.scratch_bytes, lowering.scratch_bytes());
      continue;
    }
    const Schedule schedule = make_schedule(*this, rank);
    result.scratch_bytes = std::max(result.scratch_bytes, schedule.scratch_bytes);
    std::ranges::for_each(schedule.rounds, add);
  }
  if (native_) {
    result.steps.push_back(
        fmt::format("native {} in groups of {}", name(native_->kind), native_->axes.size()));
  }
  for (const StageTotals& stage : totals) stage.describe(result.steps);
  return result;
}

std::string Plan::to_string() const {
  const Traffic traffic = total_traffic();
  const std::int64_t inside = traffic.bytes_inside_hosts;
  const std::int64_t between = traffic.bytes_between_hosts;
  const Survey found = survey();
  std::string out = fmt::format("Plan: {}\n", summary());
  for (std::size_t i = 0; i < found.steps.size(); ++i) {
    out += fmt::format("  {}. {}\n", i + 1, found.steps[i]);
  }
  out += fmt::format("  between devices: {} ({} inside hosts, {} between hosts)\n",
                     format_bytes(inside + between), format_bytes(inside), format_bytes(between));
  return out + fmt::format("  {}, {}, at most {} of scratch on a rank",
                           count_of(std::ssize(ranks_), "rank", "ranks"),
                           count_of(native_ ? native_->parts : rounds_.size(), "round", "rounds"),
                           format_bytes(found.scratch_bytes));
}

}  // namespace shardmesh
