#include "shardmesh/collectives/health/monitor.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "shardmesh/collectives/channel.h"
#include "shardmesh/core/error.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {

Monitor::Monitor(Topology topology, double timeout, double liveness, bool watched)
    : topology_(std::move(topology)), timeout_(timeout), liveness_(liveness), watched_(watched) {
  latest_[""] = &standing("", everyone());  // All took part in the start.
}

std::vector<std::int32_t> Monitor::everyone() const {
  std::vector<std::int32_t> all(topology_.clients.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Standing& Monitor::standing(const std::string& channel, const std::vector<std::int32_t>& members) {
  const std::uint64_t id = Standing::id_for(channel, members);
  const std::lock_guard lock(mutex_);
  Standing& made = standings_.try_emplace(id, *this, channel, members).first->second;
  if (closed_) fail(made, *closed_, /*announce=*/false);
  if (broken_.contains(id)) fail(made, broken_.at(id), /*announce=*/false);
  for (const auto& [process, failure] : lost_) {
    if (made.includes(process)) fail(made, failure, /*announce=*/false);
  }
  return made;
}

// A process leaves only once its calls are agreed, so it has not made one that is new here.
void Monitor::admit(Standing& standing, const Operation& operation) {
  latest_[standing.channel()] = &standing;
  if (left_.empty() || standing.failed()) return;
  const auto gone =
      std::ranges::find_if(standing.members(), [&](std::int32_t p) { return left_.contains(p); });
  if (gone == standing.members().end()) return;
  fail(standing, {Failure::Kind::kOther, fmt::format("{} left the job without calling {}",
                                                     standing.name(*gone), operation.description)});
}

std::uint32_t Monitor::queue_call(Standing& standing, bool writes) {
  const std::lock_guard lock(mutex_);
  retire();
  ++tickets_;
  if (!standing.failed()) queued_.push_back({&standing, standing.log_.count(), tickets_, writes});
  return tickets_;
}

void Monitor::capture_call(Standing& standing, bool writes) {
  const std::lock_guard lock(mutex_);
  standing.has_graph_ = true;
  standing.graph_writes_ = standing.graph_writes_ || writes;
}

bool Monitor::gpu_is_idle() {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(queued_,
                             [&](const auto& call) { return receipts_->has(call.ticket); });
}

// A peer that gives up ends the stream's waits too, so the receipt alone proves nothing.
bool Monitor::is_over(const QueuedCall& call) const {
  const Standing& standing = *call.standing;
  return standing.log_.agreed() >= call.number && receipts_->has(call.ticket) &&
         standing.hooks_.called_off().empty();
}

void Monitor::retire() {
  while (!queued_.empty() && is_over(queued_.front())) queued_.pop_front();
}

bool Monitor::has_work_on_gpu(const Standing& standing) const {
  return !standing.failed() &&
         (standing.has_graph_ ||
          std::ranges::find(queued_, &standing, &QueuedCall::standing) != queued_.end());
}

std::string Monitor::gpu_error(const Standing& standing) const {
  if (!has_work_on_gpu(standing)) return "";
  const std::string error = standing.hooks_.called_off();
  const bool unfinished = std::ranges::any_of(queued_, [&](const QueuedCall& call) {
    return call.standing == &standing && !receipts_->has(call.ticket);
  });
  return error.empty() && (unfinished || standing.has_graph_) ? standing.hooks_.stuck() : error;
}

void Monitor::fail(Standing& standing, Failure failure, bool announce) {
  if (standing.failed()) return;
  bool called_off = standing.has_graph_;
  bool spoilt = standing.graph_writes_;
  std::vector<Standing*> tainted;
  for (const QueuedCall& call : queued_) {
    if (call.standing != &standing) {
      if (spoilt && (!standing.graph_writes_ || !is_over(call))) tainted.push_back(call.standing);
    } else if (called_off || !is_over(call)) {
      called_off = true;
      spoilt = spoilt || call.writes;
    }
  }
  std::erase_if(queued_, [&](const QueuedCall& call) { return call.standing == &standing; });
  standing.untold_ = spoilt       ? Untold::kBadResults
                     : called_off ? Untold::kFailure
                                  : Untold::kNothing;
  standing.failure_ = std::move(failure);
  standing.failed_ = any_failed_ = true;
  if (!closed_) latest_failure_ = standing.failure_.message;
  if (announce) to_announce_.emplace_back(standing.id(), standing.failure_);
  // Such a job has one NCCL communicator for all, and no way to tell its peers.
  if (!watched_ && called_off && !closed_) {
    closed_ = standing.failure_;
    for (auto& entry : standings_) tainted.push_back(&entry.second);
  }
  // Their work is called off first, before the stream gets to it.
  for (Standing* other : tainted) {
    if (other->failed()) continue;
    fail(*other, standing.failure_);
    if (spoilt && other->channel() == standing.channel()) other->untold_ = Untold::kNothing;
  }
  if (standing.hooks_.abort) to_abort_.push_back(standing.hooks_.abort);
  wake_watchdog();
}

void Monitor::lose(std::int32_t process, const Failure& failure) {
  lost_.try_emplace(process, failure);
  for (auto& [id, standing] : standings_) {
    if (standing.includes(process)) fail(standing, failure, /*announce=*/false);
  }
}

void Monitor::hear_broken(std::uint64_t communicator, const Failure& failure) {
  const auto found = standings_.find(communicator);
  if (found == standings_.end()) broken_.try_emplace(communicator, failure);
  if (found == standings_.end() || found->second.failed()) return;
  Standing& standing = found->second;
  fail(standing, failure, /*announce=*/false);
  // A rank that lags need not make the next call to hear that it has failed.
  if (latest_[standing.channel()] == &standing) {
    standing.untold_ = std::max(standing.untold_, Untold::kFailure);
  }
}

void Monitor::close(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  closed_ = failure;
  for (auto& [id, standing] : standings_) {
    fail(standing, failure, /*announce=*/false);
    standing.untold_ = Untold::kNothing;
  }
}

bool Monitor::is_closed() {
  const std::lock_guard lock(mutex_);
  return closed_.has_value();
}

void Monitor::raise_untold(Untold least) {
  if (!any_failed_) return;
  const std::string& channel = current_channel();
  const std::lock_guard lock(mutex_);
  const Standing* first = nullptr;
  for (auto& [id, standing] : standings_) {
    const bool own = standing.channel() == channel;
    if (standing.untold_ < (own ? least : Untold::kBadResults)) continue;
    if (first == nullptr) first = &standing;
    if (own) standing.untold_ = Untold::kNothing;
  }
  if (first != nullptr) first->failure_.raise();
}

void Monitor::check_results() { raise_untold(Untold::kBadResults); }
void Monitor::report() { raise_untold(Untold::kFailure); }

std::optional<std::string> Monitor::take_unreported_failure() {
  const std::lock_guard lock(mutex_);
  std::optional<std::string> found;
  for (auto& [id, standing] : standings_) {
    if (std::exchange(standing.untold_, Untold::kNothing) == Untold::kNothing) continue;
    found = standing.failure_.message;
  }
  return found;
}

void Monitor::wait_for_gpu(const std::function<bool()>& done) {
  // Work that a link has called off may have ended before the watchdog has found out why.
  const auto in_doubt = [&] {
    const std::lock_guard lock(mutex_);
    retire();
    return std::ranges::any_of(standings_, [&](const auto& entry) {
      const Standing& s = entry.second;
      return has_work_on_gpu(s) && !s.hooks_.called_off().empty();
    });
  };
  Stopwatch stopwatch;
  wait_until([&] {
    if (done() && !in_doubt()) return true;
    check_results();
    if (stopwatch.read() <= timeout_) return false;
    const std::lock_guard lock(mutex_);
    Failure failure{Failure::Kind::kTimeout,
                    fmt::format("{} waited {:g} s for work on its GPU",
                                rank_name(topology_, topology_.self), timeout_)};
    if (queued_.empty()) throw Timeout(failure.message);
    Standing& first = *queued_.front().standing;
    if (!first.diagnosis_.empty()) failure.message += ": " + first.diagnosis_;
    fail(first, failure);
    if (first.channel() == current_channel()) first.untold_ = Untold::kNothing;
    failure.raise();
  });
  check_results();
}

void Monitor::await_agreement() {
  std::vector<Standing*> unsure;
  std::unique_lock lock(mutex_);
  for (auto& [id, standing] : standings_) {
    const bool open = !standing.failed() && standing.log_.agreed() < standing.to_compare_;
    if (open && standing.channel() == current_channel()) unsure.push_back(&standing);
  }
  lock.unlock();
  for (Standing* standing : unsure) standing->await_agreement_or_failure();
  check_results();
}

void Monitor::wake_watchdog() {
  woken_ = true;
  wake_.notify_one();
}

}  // namespace shardmesh
