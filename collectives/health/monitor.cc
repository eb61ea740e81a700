#include "shardmesh/collectives/health/monitor.h"

#include <fmt/format.h>

#include "shardmesh/core/error.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {

std::string rank_name(const Topology& topology, std::int32_t process) {
  const Client& client = topology.clients.at(process);
  if (topology.clients.front().job == topology.clients.back().job) {
    return fmt::format("rank {}", client.task);
  }
  return fmt::format("rank {} of job '{}'", client.task, client.job);
}

Monitor::Monitor(Topology topology, double timeout, bool watched)
    : topology_(std::move(topology)),
      timeout_(timeout),
      watched_(watched),
      notes_(topology_.clients.size()) {}

void Monitor::announce(const OperationPtr& operation, bool confirmed) {
  check();
  if (!watched_) return;
  const std::lock_guard lock(mutex_);
  new_calls_.push_back(operation);
  ++num_calls_;
  if (!confirmed) num_to_agree_ = num_calls_;
}

void Monitor::await_verdict() {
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
  const std::string message =
      failure_.message + ". The job has failed; shutdown() then initialize() starts afresh";
  if (failure_.kind == Failure::Kind::kTimeout) throw Timeout(message);
  if (failure_.kind == Failure::Kind::kDisagreement) throw Disagreement(message);
  throw CommunicationError(message);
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

void Monitor::fail(Failure failure) {
  {
    const std::lock_guard lock(mutex_);
    if (failed_) return;
    failure_ = std::move(failure);
    failed_ = true;
  }
  wake_watchdog();
}

void Monitor::blame(const std::string& symptom) {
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

void Monitor::post_note(std::uint64_t key, std::string value) {
  {
    const std::lock_guard lock(mutex_);
    notes_[topology_.self][key] = std::move(value);
  }
  wake_watchdog();
}

std::string Monitor::await_note(std::int32_t process, std::uint64_t key) {
  std::string value;
  const auto arrived = [&] {
    const std::lock_guard lock(mutex_);
    const auto found = notes_[process].find(key);
    if (found != notes_[process].end()) value = found->second;
    return found != notes_[process].end();
  };
  wait(fmt::format("{} to open a communicator", rank_name(topology_, process)), arrived, true);
  return value;
}

void Monitor::wake_watchdog() {
  const std::lock_guard lock(mutex_);
  woken_ = true;
  wake_.notify_one();
}

}  // namespace shardmesh
