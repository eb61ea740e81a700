#include "shardmesh/sync/desk.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/sync/net/line.h"
#include "shardmesh/sync/problem.h"

namespace shardmesh::sync {
namespace {

using Ask = wire::ToDesk::Ask;

constexpr int kStepsOfLease = 2;
constexpr int kMostNeighbours = 16;

wire::FromDesk answer_with(const wire::Problem& problem) {
  wire::FromDesk answer;
  *answer.mutable_problem() = problem;
  return answer;
}

std::string describe(const wire::ToDesk::Arrive& call) {
  return fmt::format("version {}{}", call.version(), call.snapshot() ? " as a snapshot" : "");
}

}  // namespace

Desk::Desk(int size, std::uint64_t first_id, Answer answer)
    : answer_(std::move(answer)), last_id_(first_id), seats_(size), by_rank_(size) {}

void Desk::hear(Caller caller, wire::ToDesk request, double now) {
  if (request.has_arrive()) arrive(caller, std::move(*request.mutable_arrive()), now);
  if (request.has_ask()) ask(caller, request.ask());
  if (request.has_step()) step(caller, request.step(), now);
  if (request.has_enough() && seats_[0].caller == caller) wait_for_ = 0;
  advance(now);
}

void Desk::hang_up(Caller caller, double now) {
  std::erase_if(asking_, [&](const Member& member) { return member.caller == caller; });
  if (const auto seat = std::ranges::find(seats_, caller, &Seat::caller);
      seat != seats_.end() && phase_ != Phase::kBroken) {
    seat->waiting = false;
    refuse_call(make_problem(fmt::format("rank {} of the publisher has ended, or closed it",
                                         seat - seats_.begin())),
                Phase::kBroken);
  }
  for (auto lease = leases_.begin(); lease != leases_.end(); ++lease) {
    const auto member = std::ranges::find(lease->members, caller, &Member::caller);
    if (member == lease->members.end()) continue;
    const wire::Problem lost = make_problem(
        fmt::format("rank {} of the subscriber has ended, or given up", member->ask.rank()));
    end_lease(lease, &lost);
    break;
  }
  advance(now);
}

void Desk::arrive(Caller caller, wire::ToDesk::Arrive arrival, double now) {
  // A seat is taken only once, so the ranks of a restarted publisher cannot join this one.
  if (arrival.size() != std::ssize(seats_) || arrival.rank() < 0 ||
      arrival.rank() >= arrival.size() ||
      seats_[arrival.rank()].caller.value_or(caller) != caller ||
      (phase_ == Phase::kBroken && !seats_[arrival.rank()].caller)) {
    throw CommunicationError("it is a rank of another publisher");
  }
  if (phase_ == Phase::kBroken) return answer_(caller, answer_with(*problem_));
  if (arrival.has_catalogue()) {
    check_catalogue(arrival.catalogue());
    by_rank_[arrival.rank()] = std::move(*arrival.mutable_catalogue());
    changed_ = true;
  }
  if (std::ranges::none_of(seats_, &Seat::waiting)) ranks_due_ = now + arrival.patience();
  Seat& seat = seats_[arrival.rank()];
  seat = {caller, true, std::move(arrival)};
}

void Desk::step(Caller caller, const wire::ToDesk::Step& step, double now) {
  const auto from = [&](std::string_view whose, std::ptrdiff_t rank, std::size_t size) {
    if (size == 1) return step.problem();
    return make_problem(fmt::format("rank {} of the {}: {}", rank, whose, step.problem().text()),
                        step.problem().kind());
  };
  if (const auto seat = std::ranges::find(seats_, caller, &Seat::caller); seat != seats_.end()) {
    if (phase_ == Phase::kBroken) return answer_(caller, answer_with(*problem_));
    seat->waiting = true;
    if (step.has_problem()) problem_ = from("publisher", seat - seats_.begin(), seats_.size());
    return;
  }
  // A member whose lease has ended has its answer already.
  for (auto lease = leases_.begin(); lease != leases_.end(); ++lease) {
    const auto member = std::ranges::find(lease->members, caller, &Member::caller);
    if (member == lease->members.end()) continue;
    if (step.has_problem()) {
      const wire::Problem problem = from("subscriber", member->ask.rank(), lease->members.size());
      end_lease(lease, &problem);
      return;
    }
    if (++member->steps == kStepsOfLease) lease->linger = std::min(lease->linger, step.linger());
    if (std::ranges::any_of(lease->members,
                            [&](const Member& m) { return m.steps <= lease->steps; }))
      return;
    lease->leave_at = now + lease->linger;
    if (++lease->steps == kStepsOfLease) return;
    for (const Member& each : lease->members) answer_(each.caller, {});
    return;
  }
}

void Desk::ask(Caller caller, const Ask& ask) {
  if (ask.purpose() == Ask::POLL) return answer_(caller, describe_offer());
  if (ask.rank() < 0 || ask.rank() >= ask.size()) throw CommunicationError("it has no rank");
  asking_.push_back({caller, ask});
}

void Desk::advance(double now) {
  confirm_leases(now, /*at_once=*/false);
  if (phase_ == Phase::kGathering && all_wait(now)) begin_call(now);
  if (phase_ == Phase::kDraining) drain(now);
  if (phase_ == Phase::kPreparing && all_wait(now)) {
    if (problem_) return refuse_call(*problem_, Phase::kGathering);
    deadline_ = now + seats_[0].arrival.timeout();
    on_offer_ = true;
    phase_ = Phase::kServing;
  }
  grant_leases();
  if (phase_ == Phase::kServing) serve(now);
}

bool Desk::all_wait(double now) {
  if (std::ranges::all_of(seats_, &Seat::waiting)) return true;
  if (now < ranks_due_ || std::ranges::none_of(seats_, &Seat::waiting)) return false;
  std::vector<std::string> late;
  for (std::size_t r = 0; r < seats_.size(); ++r) {
    if (!seats_[r].waiting) late.push_back(std::to_string(r));
  }
  refuse_call(make_problem(fmt::format("rank {} of the publisher did not come in time; every rank "
                                       "calls publish",
                                       list_some(late)),
                           wire::Problem::TIMEOUT),
              Phase::kBroken);
  return false;
}

void Desk::begin_call(double now) {
  const wire::ToDesk::Arrive& first = seats_[0].arrival;
  try {
    for (const Seat& seat : seats_) {
      if (describe(seat.arrival) == describe(first)) continue;
      fail("rank 0 publishes {}, but rank {} publishes {}", describe(first), seat.arrival.rank(),
           describe(seat.arrival));
    }
    if (changed_) {
      auto copy = std::make_shared<wire::Copy>();
      *copy->mutable_catalogue() = merge(by_rank_);
      copy->set_id(++last_id_);
      catalogue_ = std::move(copy);
      changed_ = false;
    }
  } catch (const InvalidArgument& error) {
    return refuse_call(problem_of(error), Phase::kGathering);
  }
  on_offer_ = false;
  latest_ = {++last_id_, first.version(), first.verify()};
  wait_for_ = first.wait_for();
  deadline_ = now + first.timeout();
  delivered_.clear();
  failed_.clear();
  phase_ = Phase::kDraining;
}

void Desk::drain(double now) {
  const std::uint64_t newest = leases_.empty() ? 0 : leases_.back().offer;
  const auto is_older = [&](const Lease& lease) { return lease.offer != newest; };
  if (now >= deadline_) revoke_leases(is_older);
  if (std::ranges::any_of(leases_, is_older)) return;
  wire::FromDesk answer;
  answer.set_offer(latest_.id);
  answer.set_keep(newest);
  ranks_due_ = now + seats_[0].arrival.patience();
  end_phase(answer, Phase::kPreparing);
}

void Desk::serve(double now) {
  const bool snapshot = seats_[0].arrival.snapshot();
  if (delivered_.size() < wait_for_ && now < deadline_) return;
  if (!snapshot) {
    on_offer_ = false;
    const auto is_current = [&](const Lease& lease) { return lease.offer == latest_.id; };
    if (now >= deadline_) {
      confirm_leases(now, /*at_once=*/true);
      revoke_leases(is_current);
    }
    if (std::ranges::any_of(leases_, is_current)) return;
  }
  wire::FromDesk report;
  for (const std::string& name : delivered_) report.add_delivered(name);
  for (const auto& [name, reason] : failed_) {
    if (delivered_.contains(name)) continue;
    report.add_failed(name);
    report.add_reasons(reason);
  }
  end_phase(report, Phase::kGathering);
}

void Desk::end_phase(const wire::FromDesk& answer, Phase next) {
  for (auto seat = seats_.rbegin(); seat != seats_.rend(); ++seat) {
    if (std::exchange(seat->waiting, false)) answer_(*seat->caller, answer);
  }
  phase_ = next;
}

void Desk::refuse_call(const wire::Problem& problem, Phase next) {
  const wire::FromDesk answer = answer_with(problem);
  problem_.reset();
  if (next == Phase::kBroken) {
    problem_ = answer.problem();
    on_offer_ = false;
    // A lease whose members have read is whole, whatever happens now.
    confirm_leases(0, /*at_once=*/true);
    while (!leases_.empty()) end_lease(leases_.begin(), &answer.problem());
  }
  end_phase(answer, next);
}

wire::FromDesk Desk::describe_offer() const {
  wire::FromDesk answer;
  if (!on_offer_) return answer;
  answer.set_offer(latest_.id);
  answer.set_version(latest_.version);
  answer.set_verify(latest_.verify);
  answer.set_catalogue_id(catalogue_->id());
  return answer;
}

void Desk::grant_leases() {
  if (!on_offer_ || asking_.empty()) return;
  // The latest to ask for each place. Going by name gives neighbours the same order every time.
  std::map<std::pair<std::string, int>, std::map<int, Member>> subscribers;
  std::set<Caller> served;
  for (const Member& member : asking_) {
    const Ask& ask = member.ask;
    if (ask.purpose() == Ask::LIST) {
      answer_(member.caller, describe_offer());
      served.insert(member.caller);
    } else if (!ask.has_version() || ask.version() == latest_.version) {
      subscribers[{ask.name(), ask.size()}].insert_or_assign(ask.rank(), member);
    }
  }
  for (auto& [key, ranks] : subscribers) {
    const auto has_it = [&](const auto& entry) { return entry.second.ask.has() == latest_.id; };
    if (std::ssize(ranks) < key.second || std::ranges::all_of(ranks, has_it)) continue;
    std::vector<Member> members;
    for (auto& entry : ranks) served.insert(members.emplace_back(std::move(entry.second)).caller);
    grant(std::move(members));
  }
  std::erase_if(asking_, [&](const Member& member) { return served.contains(member.caller); });
}

void Desk::grant(std::vector<Member> members) {
  Lease& lease = leases_.emplace_back(Lease{latest_.id, std::move(members)});
  const auto& shelves = catalogue_->catalogue().shelves();
  for (const Member& member : lease.members) {
    wire::FromDesk answer = describe_offer();
    const wire::Place& place = member.ask.self().address().place();
    const bool needs_network = std::any_of(shelves.begin(), shelves.end(), [&](const auto& shelf) {
      return shelf.address().place().host() != place.host();
    });
    for (const Lease& other : leases_) {
      for (const Member& earlier : other.members) {
        if (&earlier == &member || !needs_network || other.offer != lease.offer) break;
        if (answer.neighbours_size() == kMostNeighbours ||
            !are_neighbours(earlier.ask.self().address().place(), place)) {
          continue;
        }
        *answer.add_neighbours() = earlier.ask.self();
        lease.follows.insert(earlier.caller);
      }
    }
    answer_(member.caller, answer);
  }
}

void Desk::confirm_leases(double now, bool at_once) {
  const auto is_followed = [&](const Lease& lease) {
    return std::ranges::any_of(leases_, [&](const Lease& other) {
      const auto is_source = [&](const Member& m) { return other.follows.contains(m.caller); };
      return other.steps < kStepsOfLease && std::ranges::any_of(lease.members, is_source);
    });
  };
  for (auto lease = leases_.begin(); lease != leases_.end();) {
    const bool may_go = lease->steps == kStepsOfLease &&
                        (at_once || now >= lease->leave_at || !is_followed(*lease));
    lease = may_go ? end_lease(lease, nullptr) : std::next(lease);
  }
}

Desk::Leases::iterator Desk::end_lease(Leases::iterator lease, const wire::Problem* problem) {
  for (const Member& member : lease->members)
    answer_(member.caller, problem != nullptr ? answer_with(*problem) : wire::FromDesk());
  if (lease->offer == latest_.id && problem != nullptr) failed_[lease->name()] = problem->text();
  if (lease->offer == latest_.id && problem == nullptr) delivered_.insert(lease->name());
  return leases_.erase(lease);
}

void Desk::revoke_leases(const std::function<bool(const Lease&)>& which) {
  const wire::Problem late =
      make_problem(fmt::format("it did not finish within the publisher's timeout of {:g} s",
                               seats_[0].arrival.timeout()),
                   wire::Problem::TIMEOUT);
  for (auto lease = leases_.begin(); lease != leases_.end();)
    lease = which(*lease) ? end_lease(lease, &late) : std::next(lease);
}

}  // namespace shardmesh::sync
