#include "shardmesh/collectives/health/standing.h"

#include <fmt/format.h>

#include <algorithm>

#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

/// Long enough that hundreds of ranks which wait for hours take little of a host.
constexpr std::chrono::microseconds kLongestSleep(20'000);
constexpr std::chrono::microseconds kPollingSleep(100);

}  // namespace

Standing::Standing(Monitor& monitor, std::string channel, std::vector<std::int32_t> members)
    : monitor_(monitor),
      channel_(std::move(channel)),
      members_(std::move(members)),
      id_(id_for(channel_, members_)),
      log_(members_, self()) {}

std::uint64_t Standing::id_for(std::string_view channel, const std::vector<std::int32_t>& members) {
  return Hasher().add_text(channel).add_all(members).value();
}

bool Standing::includes(std::int32_t process) const {
  return std::ranges::binary_search(members_, process);
}

std::int32_t Standing::self() const { return monitor_.topology().self; }

std::string Standing::name(std::int32_t process) const {
  return rank_name(monitor_.topology(), process);
}

void Standing::check() {
  if (!failed_) return;
  mark_reported();
  failure_.raise();  // It no longer changes.
}

void Standing::mark_reported() {
  const std::lock_guard lock(monitor_.mutex_);
  untold_ = Untold::kNothing;
}

void Standing::wait(std::string_view what, const std::function<bool()>& done, Needs needs) {
  if (!done()) wait_or_fail(what, done, needs);
  check();
}

void Standing::wait_or_fail(std::string_view what, const std::function<bool()>& done, Needs needs) {
  std::shared_ptr<void> waiting;
  if (needs == Needs::kWatchdog) {
    const std::lock_guard lock(monitor_.mutex_);
    ++waiters_;
    monitor_.wake_watchdog();
    waiting.reset(this, [](Standing* self) {
      const std::lock_guard held(self->monitor_.mutex_);
      --self->waiters_;
    });
  }
  Stopwatch stopwatch;
  wait_until(
      [&] {
        if (done()) return true;
        const double waited = stopwatch.read();
        // Without the store nobody can tell a peer that is late from one that is dead.
        const bool blind =
            monitor_.store_is_lost_ && (needs >= Needs::kStore || waited > monitor_.liveness());
        if (blind || waited > monitor_.timeout()) give_up(what, waited, needs);
        return failed();
      },
      needs == Needs::kPolling ? kPollingSleep : kLongestSleep);
}

void Standing::give_up(std::string_view what, double waited, Needs needs) {
  const std::lock_guard lock(monitor_.mutex_);
  const bool overdue = waited > monitor_.timeout();
  if (!overdue && symptom_ && needs == Needs::kWatchdog) return;  // The watchdog says more.
  const std::string cause = !diagnosis_.empty()  ? diagnosis_
                            : monitor_.watched() ? "no rank is known to be at fault"
                                                 : "with no store, the rank at fault is unknown";
  monitor_.fail(*this, {overdue ? Failure::Kind::kTimeout : Failure::Kind::kOther,
                        fmt::format("{} waited {:.3g} s for {}: {}", name(self()),
                                    std::min(waited, monitor_.timeout()), what, cause)});
}

std::uint64_t Standing::log_call(const OperationPtr& operation, bool links_confirm) {
  std::unique_lock lock(monitor_.mutex_);
  monitor_.admit(*this, *operation);
  latest_ = operation;
  if (!failed_) log_.add(operation);
  if (!monitor_.watched()) log_.confirm();  // Nobody will compare it.
  if (!links_confirm) {
    if (to_compare_ <= log_.agreed() && monitor_.dozing_) monitor_.wake_watchdog();
    to_compare_ = log_.count();
  }
  const std::uint64_t fingerprint = log_.fingerprint();
  lock.unlock();
  check();
  return fingerprint;
}

void Standing::confirm() {
  const std::lock_guard lock(monitor_.mutex_);
  log_.confirm();
}

void Standing::await_agreement() {
  await_agreement_or_failure();
  check();
}

void Standing::await_agreement_or_failure() {
  std::unique_lock lock(monitor_.mutex_);
  const std::uint64_t needed = log_.count();
  lock.unlock();
  const auto agreed = [&] {
    const std::lock_guard held(monitor_.mutex_);
    return log_.agreed() >= needed;
  };
  if (!agreed()) wait_or_fail("the other ranks to make the same calls", agreed, Needs::kWatchdog);
}

void Standing::fail(Failure failure) {
  const std::lock_guard lock(monitor_.mutex_);
  monitor_.fail(*this, std::move(failure));
}

void Standing::await_verdict(Failure symptom) {
  const std::string what = symptom.message;
  {
    const std::lock_guard lock(monitor_.mutex_);
    if (!symptom_) symptom_ = std::move(symptom);
  }
  for (;;) {
    wait(
        fmt::format("the cause of this ({})", what), [] { return false; }, Needs::kWatchdog);
  }
}

void Standing::blame(const std::string& symptom) {
  await_verdict({Failure::Kind::kOther, fmt::format("on {}, {}", name(self()), symptom)});
}

void Standing::disagree(std::int32_t peer) {
  // The watchdog will have both sides' descriptions, if there is a store.
  await_verdict({Failure::Kind::kDisagreement,
                 fmt::format("ranks disagree: {} called {}, but {} called something else",
                             name(self()), latest_->description, name(peer))});
}

void Standing::set_hooks(Hooks hooks) {
  const std::lock_guard lock(monitor_.mutex_);
  hooks_ = std::move(hooks);
}

}  // namespace shardmesh
