#include "shardmesh/collectives/health/gossip.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "shardmesh/collectives/health/ranges.h"
#include "shardmesh/collectives/status.pb.h"
#include "shardmesh/core/contains.h"

namespace shardmesh {
namespace {

constexpr std::size_t kMostSuspects = 4;

/// A large job beats more slowly, to spare its store, as far as its deadlines allow.
double beat_for(std::int32_t size, double liveness, double timeout) {
  constexpr double kBeatsInAll = 250;  // Each second.
  return std::clamp(std::min(liveness / 10, timeout / 20), 0.01,
                    std::clamp(size / kBeatsInAll, 0.1, 2.0));
}

}  // namespace

Gossip::Gossip(std::int32_t self, std::int32_t size, double liveness, double timeout)
    : self_(self), size_(size), liveness_(liveness), beat_(beat_for(size, liveness, timeout)) {
  for (std::int64_t reach = kMostContacts + 1; reach < size; reach *= 2) ++hops_;
  choose_contacts(0);
}

void Gossip::choose_contacts(double now) {
  std::vector<std::int32_t> gone;
  std::ranges::set_union(lost_, left_, std::back_inserter(gone));
  gone_when_chosen_ = gone.size();
  std::erase(gone, self_);
  const std::int64_t live = size_ - std::ssize(gone);
  const std::int64_t own = self_ - (std::ranges::lower_bound(gone, self_) - gone.begin());
  const std::array graph = {own + 1,     own + live - 1, 2 * own,
                            2 * own + 1, own / 2,        (own + live) / 2};
  const std::vector<std::int32_t> before = std::exchange(contacts_, {});
  for (std::int32_t k = 0; k < kMostContacts; ++k) {
    const std::int64_t index = live <= kMostContacts + 1 ? own + 1 + k : graph.at(k);
    auto process = static_cast<std::int32_t>(index % live);
    for (const std::int32_t absent : gone) process += absent <= process ? 1 : 0;
    if (process == self_ || contains(contacts_, process)) continue;
    contacts_.push_back(process);
    if (!contains(before, process)) heard_[process].at = now;
  }
  // Or many that died together would be given new watchers, who would start counting afresh.
  for (const std::int32_t old : before) {
    const bool is_silent = now - heard_[old].at > kMissedBeats * beat_;
    if (is_silent && !is_gone(old) && !contains(contacts_, old)) contacts_.push_back(old);
  }
}

std::vector<std::int32_t> Gossip::late(double now) const {
  std::vector<std::int32_t> found = contacts_;
  std::erase_if(found, [&](std::int32_t p) { return now - heard_.at(p).at < 2.5 * beat_; });
  return found;
}

void Gossip::depart(std::int32_t process, bool cleanly) {
  if (process < 0 || process >= size_ || is_gone(process)) return;
  (cleanly ? left_ : lost_).insert(process);
  (cleanly ? news_.left : news_.lost).push_back(process);
  changed_ = true;
}

void Gossip::leave() {
  if (!is_gone(self_)) left_.insert(self_);
  changed_ = true;
}

void Gossip::announce(std::uint64_t communicator, const Failure& failure, double now) {
  if (!broken_.insert(communicator).second) return;
  recently_broken_[communicator] = {failure, now};
  news_.broken.emplace_back(communicator, failure);
  changed_ = true;
}

bool Gossip::hear(std::int32_t process, const proto::Status& status, double now) {
  Heard& heard = heard_[process];
  // One that was lost and has woken has slept through the others' heartbeats.
  if (lost_.contains(process) || status.heartbeat() <= heard.heartbeat) return false;
  heard = {status.heartbeat(), now};
  for_each_in_ranges(status.lost(), [&](std::int32_t p) { depart(p, /*cleanly=*/false); });
  for_each_in_ranges(status.left(), [&](std::int32_t p) { depart(p, /*cleanly=*/true); });
  for (const auto& broken : status.breakages()) {
    announce(broken.communicator(), {static_cast<Failure::Kind>(broken.kind()), broken.message()},
             now);
  }
  for (const auto& suspect : status.suspects()) {
    heard.suspects[suspect.process()] = {suspect.hops() + 1, suspect.silence()};
  }
  return true;
}

// A suspicion that its origin has dropped goes round, but gains a hop each time and so dies out.
void Gossip::judge(double now, bool started) {
  const Suspects before = std::exchange(suspects_, {});
  const auto suspect = [&](std::int32_t process, Suspicion why) {
    if (process == self_ || is_gone(process) || why.hops > hops_) return;
    Suspicion& known = suspects_.try_emplace(process, why).first->second;
    if (why.hops < known.hops) known = why;
  };
  for (const std::int32_t contact : contacts_) {
    const Heard& heard = heard_[contact];
    const double silence = now - heard.at;
    if (started && silence > liveness_ && !lost_.contains(self_))
      depart(contact, /*cleanly=*/false);
    if (silence > kMissedBeats * beat_) {
      suspect(contact, {0, silence});
      continue;
    }
    for (const auto& [process, why] : heard.suspects) suspect(process, why);
  }
  while (suspects_.size() > kMostSuspects) suspects_.erase(std::prev(suspects_.end()));
  for (const auto& entry : suspects_) changed_ = changed_ || !before.contains(entry.first);
  if (lost_.size() + left_.size() != gone_when_chosen_) choose_contacts(now);
  // By then every process has read it, or is lost.
  std::erase_if(recently_broken_, [&](const auto& entry) {
    return now - entry.second.known_at > 2 * liveness_ + time_to_suspect();
  });
}

void Gossip::tell(proto::Status& status, double now) {
  status.set_heartbeat(++heartbeat_);
  write_ranges(lost_, *status.mutable_lost());
  write_ranges(left_, *status.mutable_left());
  for (const auto& [process, why] : suspects_) {
    proto::Status::Suspect* out = status.add_suspects();
    out->set_process(process);
    out->set_hops(why.hops);
    out->set_silence(static_cast<float>(why.silence));
  }
  for (const auto& [communicator, breakage] : recently_broken_) {
    proto::Status::Breakage* out = status.add_breakages();
    out->set_communicator(communicator);
    out->set_kind(static_cast<int>(breakage.failure.kind));
    out->set_message(breakage.failure.message);
  }
  told_at_ = now;
  changed_ = false;
}

std::vector<std::pair<std::int32_t, double>> Gossip::suspects() const {
  std::vector<std::pair<std::int32_t, double>> all;
  for (const auto& [process, why] : suspects_) all.emplace_back(process, why.silence);
  return all;
}

}  // namespace shardmesh
