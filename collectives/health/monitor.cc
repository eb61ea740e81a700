#include "shardmesh/collectives/health/monitor.h"

#include <fmt/format.h>

#include <algorithm>

#include "shardmesh/core/error.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

constexpr std::uint64_t kForEver = UINT64_MAX;

[[noreturn]] void raise(const Failure& failure, std::string_view advice) {
  const std::string message = fmt::format("{}. {}", failure.message, advice);
  if (failure.kind == Failure::Kind::kTimeout) throw Timeout(message);
  if (failure.kind == Failure::Kind::kDisagreement) throw Disagreement(message);
  throw CommunicationError(message);
}

[[noreturn]] void raise_for_lost_peer(const Failure& failure) {
  raise(failure, "Calls that include that rank fail until shutdown() then initialize()");
}

bool is_engaged(const Standing& standing) {
  return standing.calls_running > 0 || standing.last_queued > 0;
}

}  // namespace

std::string rank_name(const Topology& topology, std::int32_t process) {
  const Client& client = topology.clients.at(process);
  if (topology.clients.front().job == topology.clients.back().job) {
    return fmt::format("rank {}", client.task);
  }
  return fmt::format("rank {} of job '{}'", client.task, client.job);
}

Monitor::Monitor(Topology topology, double timeout, bool watched)
    : topology_(std::move(topology)), timeout_(timeout), watched_(watched) {}

Standing& Monitor::standing(const std::vector<std::int32_t>& members) {
  const std::lock_guard lock(mutex_);
  Standing& standing = standings_.try_emplace(members, Standing{members}).first->second;
  for (const auto& [process, failure] : lost_) {
    if (!standing.failure && std::ranges::binary_search(members, process))
      standing.failure = failure;
  }
  return standing;
}

bool Monitor::failed(const Standing& standing) {
  const std::lock_guard lock(mutex_);
  return failed_ || standing.failure;
}

void Monitor::check(const Standing& standing) {
  check();
  const std::lock_guard lock(mutex_);
  if (standing.failure) raise_for_lost_peer(*standing.failure);
}

void Monitor::begin_call(Standing& standing, const OperationPtr& operation, bool confirmed) {
  check();
  const std::lock_guard lock(mutex_);
  if (standing.failure) raise_for_lost_peer(*standing.failure);
  ++standing.calls_running;
  if (!watched_ || !operation) return;
  new_calls_.push_back(operation);
  ++num_calls_;
  if (!confirmed) num_to_agree_ = num_calls_;
}

void Monitor::end_call(Standing& standing, Leaves leaves) {
  const std::lock_guard lock(mutex_);
  --standing.calls_running;
  if (leaves == Leaves::kNothing || standing.last_queued == kForEver) return;
  standing.last_queued = leaves == Leaves::kGraph ? kForEver : ++num_queued_;
}

void Monitor::settle(const std::function<void()>& finish) {
  std::unique_lock lock(mutex_);
  const std::uint64_t queued = num_queued_;
  lock.unlock();
  finish();
  lock.lock();
  for (auto& entry : standings_) {
    if (entry.second.last_queued <= queued) entry.second.last_queued = 0;
  }
}

bool Monitor::is_engaged_with(const std::vector<std::int32_t>& processes) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(standings_, [&](const auto& entry) {
    return is_engaged(entry.second) && std::ranges::all_of(processes, [&](std::int32_t process) {
             return std::ranges::binary_search(entry.first, process);
           });
  });
}

void Monitor::lose(std::int32_t process, const Failure& failure) {
  bool engaged = false;
  {
    const std::lock_guard lock(mutex_);
    lost_.try_emplace(process, failure);
    for (auto& [members, standing] : standings_) {
      if (!std::ranges::binary_search(members, process)) continue;
      if (!standing.failure) standing.failure = failure;
      engaged = engaged || is_engaged(standing);
    }
  }
  if (engaged) fail(failure);
}

void Monitor::await_agreement() {
  check();
  std::unique_lock lock(mutex_);
  const std::uint64_t needed = num_to_agree_;
  lock.unlock();
  wait(
      "the other ranks to make the same calls", [&] { return num_agreed_ >= needed; }, true);
}

void Monitor::check() {
  if (!failed_) return;
  const std::lock_guard lock(mutex_);
  reported_ = true;
  raise(failure_, "The job has failed; shutdown() then initialize() starts afresh");
}

void Monitor::wait(std::string_view what, const std::function<bool()>& done, bool on_peers) {
  if (done()) return check();
  std::shared_ptr<void> waiting;
  if (on_peers) {
    ++waiters_on_peers_;
    waiting.reset(this, [](Monitor* self) { --self->waiters_on_peers_; });
    wake_watchdog();
  }
  const auto deadline = Clock::now() + std::chrono::duration<double>(timeout_);
  wait_until([&] {
    if (done()) return true;
    if (Clock::now() > deadline) {
      std::unique_lock lock(mutex_);
      const std::string cause = !diagnosis_.empty() ? diagnosis_
                                : watched_          ? "no rank is known to be at fault"
                                                    : "with no store, the rank at fault is unknown";
      lock.unlock();
      fail({Failure::Kind::kTimeout,
            fmt::format("{} waited {:g} s for {}: {}", rank_name(topology_, topology_.self),
                        timeout_, what, cause)});
    }
    return failed();
  });
  check();
}

void Monitor::fail(Failure failure, const Standing* about_to_call) {
  {
    const std::lock_guard lock(mutex_);
    if (failed_) return;
    failure_ = std::move(failure);
    for (const auto& [members, standing] : standings_) {
      if (is_engaged(standing) || &standing == about_to_call) {
        affected_.insert(members.begin(), members.end());
      }
    }
    failed_ = true;
  }
  wake_watchdog();
}

void Monitor::disagree(const Operation& operation, const std::string& peer) {
  if (!watched_) {
    fail({Failure::Kind::kDisagreement,
          fmt::format("ranks disagree: {} called {}, but {} called something else",
                      rank_name(topology_, topology_.self), operation.description, peer)});
  }
  // The watchdog has both sides' descriptions.
  for (;;)
    wait(
        "the ranks' accounts of their disagreement", [] { return false; }, true);
}

void Monitor::blame(const std::string& symptom) {
  if (!watched_) {
    fail({Failure::Kind::kOther,
          fmt::format("on {}, {}", rank_name(topology_, topology_.self), symptom)});
  }
  {
    const std::lock_guard lock(mutex_);
    if (symptom_.empty()) symptom_ = symptom;
  }
  for (;;)
    wait(
        symptom, [] { return false; }, true);
}

std::optional<std::string> Monitor::unreported_failure() {
  const std::lock_guard lock(mutex_);
  return failed_ && !reported_ ? std::optional(failure_.message) : std::nullopt;
}

void Monitor::wake_watchdog() {
  const std::lock_guard lock(mutex_);
  woken_ = true;
  wake_.notify_one();
}

}  // namespace shardmesh
