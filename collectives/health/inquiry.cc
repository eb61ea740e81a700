#include "shardmesh/collectives/health/inquiry.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/health/ranges.h"
#include "shardmesh/core/hash.h"

namespace shardmesh {
namespace {

using Kind = Failure::Kind;

/// A late call is reported a little early, so that this error, which names the rank, comes in time.
constexpr double kShareOfTimeout = 0.9;

/// "a", "a; b", or the first few and how many more.
std::string join_some(const std::vector<std::string>& parts) {
  constexpr std::ptrdiff_t kShown = 4;
  const auto end = parts.begin() + std::min(kShown, std::ssize(parts));
  return fmt::format("{}{}", fmt::join(parts.begin(), end, "; "),
                     end == parts.end() ? "" : fmt::format("; and {} more", parts.end() - end));
}

const proto::Status& status_of(std::int32_t process, const Evidence& evidence) {
  const auto found = evidence.statuses.find(process);
  return found != evidence.statuses.end() ? found->second : proto::Status::default_instance();
}

std::uint64_t channel_id(const Standing& standing) {
  return Hasher().add_text(standing.channel()).value();
}

std::string in_channel(const Standing& standing) {
  return standing.channel().empty() ? "" : fmt::format(" in channel '{}'", standing.channel());
}

struct Side {
  std::int32_t process;
  std::string description;
  std::set<std::string> names;
};

/// Reads the same on both sides.
std::string contrast(const Standing& standing, std::array<Side, 2> sides) {
  std::ranges::sort(sides, {}, &Side::process);
  std::vector<std::string> unique;
  for (const std::size_t s : {0, 1}) {
    std::vector<std::string> own;
    std::ranges::set_difference(sides[s].names, sides[1 - s].names, std::back_inserter(own));
    if (own.empty() || sides[1 - s].names.empty()) continue;
    unique.push_back(
        fmt::format("only {} has the key {}{}", standing.name(sides[s].process), own[0],
                    own.size() > 1 ? fmt::format(" and {} more", own.size() - 1) : ""));
  }
  return fmt::format("{} called {}, but {} called {}{}{}", standing.name(sides[0].process),
                     sides[0].description, standing.name(sides[1].process), sides[1].description,
                     sides[0].description == sides[1].description
                         ? ", with other devices, names or later tensors"
                         : "",
                     unique.empty() ? "" : fmt::format(": {}", fmt::join(unique, ", and ")));
}

}  // namespace

bool Inquiry::begin(double now) {
  CallLog& log = standing_.log_;
  // A call that its links confirm is looked into only if it lasts from one round to the next.
  const bool lasts = std::exchange(count_before_, log.count()) == log.count();
  is_open_ = !standing_.failed() && log.agreed() < log.count() &&
             (lasts || log.agreed() < standing_.to_compare_ || standing_.waiters_ > 0);
  log.note_time(now);
  return is_open_;
}

bool Inquiry::take_change() {
  return std::exchange(version_taken_, standing_.log_.version()) != standing_.log_.version();
}

void Inquiry::write(proto::Log& log) const {
  log.set_communicator(standing_.id());
  log.set_channel(channel_id(standing_));
  standing_.log_.write(log);
  if (log.calls_size() > 0) write_ranges(standing_.members(), *log.mutable_members());
}

void Inquiry::fail(Kind kind, std::string message) {
  standing_.monitor_.fail(standing_, {kind, std::move(message)});
}

void Inquiry::conclude(const Evidence& evidence) {
  if (standing_.failed()) return;
  std::string diagnosis;
  bool overdue = false;
  if (is_open_) {
    compare(evidence);
    settle_dispute(evidence);
    diagnosis = find_laggards(evidence, overdue);
  }
  // Those behind are often only waiting for those silent.
  std::vector<std::string> silent;
  for (const auto& [process, seconds] : evidence.gossip.suspects()) {
    if (!standing_.includes(process)) continue;
    silent.push_back(describe_silence(standing_.monitor_.topology(), process, seconds));
  }
  if (!silent.empty()) diagnosis = join_some(silent);
  if (!evidence.store_trouble.empty()) diagnosis = evidence.store_trouble;
  standing_.diagnosis_ = diagnosis;
  if (overdue) fail(Kind::kTimeout, diagnosis);
  if (evidence.store_is_lost && standing_.log_.agreed() < standing_.to_compare_) {
    fail(Kind::kOther, fmt::format("the ranks can no longer compare their calls: {}", diagnosis));
  }
  weigh_symptom(evidence, !silent.empty());
}

void Inquiry::compare(const Evidence& evidence) {
  for (const std::int32_t partner : standing_.log_.partners()) {
    for (const proto::Log& log : status_of(partner, evidence).logs()) {
      if (log.communicator() == standing_.id()) standing_.log_.read(partner, log);
    }
  }
}

void Inquiry::settle_dispute(const Evidence& evidence) {
  const std::optional<CallLog::Dispute>& dispute = standing_.log_.dispute();
  if (!dispute) return;
  std::array<Side, 2> sides = {Side{standing_.self(), dispute->mine->description},
                               Side{dispute->partner, dispute->theirs}};
  // Names can be many, so the partner posts its own only once it has seen the dispute.
  if (const auto& names = dispute->mine->names) sides[0].names = {names->begin(), names->end()};
  if (const auto& names = dispute->their_names) sides[1].names = {names->begin(), names->end()};
  if (!dispute_at_) dispute_at_ = evidence.now;
  if (!sides[0].names.empty() && !dispute->their_names &&
      evidence.now - *dispute_at_ < Gossip::kMissedBeats * evidence.gossip.beat()) {
    return;
  }
  fail(Kind::kDisagreement,
       fmt::format("ranks disagree on their operation number {}{}: {}", dispute->number,
                   in_channel(standing_), contrast(standing_, std::move(sides))));
}

// The partner has not made `call`. If it has instead made one, in the same channel, that includes
// this process and is not made here, then the two have different orders.
void Inquiry::check_order(std::int32_t partner, const CallLog::Call& call,
                          const Evidence& evidence) {
  Monitor& monitor = standing_.monitor_;
  for (const proto::Log& other : status_of(partner, evidence).logs()) {
    if (other.channel() != channel_id(standing_) || other.communicator() == standing_.id() ||
        !ranges_contain(other.members(), standing_.self())) {
      continue;
    }
    const auto here = monitor.standings_.find(other.communicator());
    const bool is_known = here != monitor.standings_.end();
    const std::uint64_t made = std::max(is_known ? here->second.log_.count() : 0, other.agreed());
    const bool has_failed = (is_known && here->second.failed()) ||
                            monitor.broken_.contains(other.communicator()) ||
                            std::ranges::any_of(monitor.lost_, [&](const auto& lost) {
                              return ranges_contain(other.members(), lost.first);
                            });
    if (has_failed || made >= other.agreed() + other.calls_size()) continue;
    const auto index = static_cast<int>(other.calls(static_cast<int>(made - other.agreed())));
    const Failure failure{
        Kind::kDisagreement,
        fmt::format("ranks disagree on the order of their calls{}: {}", in_channel(standing_),
                    contrast(standing_, {Side{standing_.self(), call.operation->description},
                                         Side{partner, other.operations(index).description()}}))};
    monitor.fail(standing_, failure);
    monitor.to_announce_.emplace_back(other.communicator(), failure);
    return;
  }
}

std::string Inquiry::find_laggards(const Evidence& evidence, bool& overdue) {
  const double patience = Gossip::kMissedBeats * evidence.gossip.beat();
  std::vector<std::string> behind;
  for (const std::int32_t partner : standing_.log_.partners()) {
    const CallLog::Call* call = standing_.log_.awaited_from(partner);
    if (call == nullptr || standing_.failed()) continue;
    const std::string& description = call->operation->description;
    const proto::Status& status = status_of(partner, evidence);
    const auto left = evidence.left_at.find(partner);
    // Its last status may arrive after the news that it has left, or never.
    if (ranges_contain(status.left(), partner) ||
        (left != evidence.left_at.end() && evidence.now - left->second > patience)) {
      fail(Kind::kOther,
           fmt::format("{} left the job without calling {}{}{}", standing_.name(partner),
                       description, status.parting().empty() ? "" : "; before that, ",
                       status.parting()));
    }
    check_order(partner, *call, evidence);
    const double waited = evidence.now - call->since.value_or(evidence.now);
    if (waited <= patience) continue;
    behind.push_back(fmt::format("{} is alive, but for {:.1f} s has not called {}{}",
                                 standing_.name(partner), waited, description,
                                 in_channel(standing_)));
    overdue = overdue || waited > kShareOfTimeout * standing_.monitor_.timeout();
  }
  return join_some(behind);
}

// A link notices a dead peer before the heartbeats do, but cannot be sure of the cause.
void Inquiry::weigh_symptom(const Evidence& evidence, bool has_suspects) {
  const Monitor& monitor = standing_.monitor_;
  std::optional<Failure>& symptom = standing_.symptom_;
  if (const std::string error = symptom ? "" : monitor.gpu_error(standing_); !error.empty()) {
    symptom = {Kind::kOther, fmt::format("on {}, {}", standing_.name(standing_.self()), error)};
  }
  if (!symptom) return;
  if (!symptom_at_) symptom_at_ = evidence.now;
  const auto left = std::ranges::find_if(
      evidence.left_at, [&](const auto& entry) { return standing_.includes(entry.first); });
  if (left != evidence.left_at.end() && standing_.diagnosis_.empty()) {
    standing_.diagnosis_ = standing_.name(left->first) + " has left the job";
  }
  const bool news_may_come = monitor.watched() && !evidence.store_is_lost;
  // A store that has stalled has the whole of `liveness` to come back.
  if (news_may_come && !has_suspects &&
      (evidence.now - *symptom_at_ < 2 * evidence.gossip.time_to_suspect() ||
       !evidence.store_trouble.empty())) {
    return;
  }
  const std::string& diagnosis = standing_.diagnosis_;
  fail(has_suspects ? Kind::kTimeout : symptom->kind,
       fmt::format("{}{}{}", diagnosis, diagnosis.empty() ? "" : "; ", symptom->message));
}

}  // namespace shardmesh
