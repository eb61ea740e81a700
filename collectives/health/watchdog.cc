#include "shardmesh/collectives/health/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "shardmesh/collectives/health/ranges.h"
#include "shardmesh/collectives/store/tcp_store.h"

namespace shardmesh {
namespace {

using Seconds = std::chrono::duration<double>;

/// The longest that a leaving process stays for its peers to read its last status.
constexpr double kLinger = 2;
/// The time between rounds while calls are being compared, and while a caller waits for that.
constexpr double kBusyPeriod = 0.02;
constexpr double kUrgentPeriod = 5e-5;

std::string status_key(std::int32_t process) { return fmt::format("status.{}", process); }

}  // namespace

Watchdog::Watchdog(Monitor& monitor, std::shared_ptr<Store> store, std::uint64_t session)
    : monitor_(monitor),
      session_(session),
      self_(monitor.topology().self),
      evidence_{Gossip(self_, static_cast<std::int32_t>(monitor.topology().clients.size()),
                       monitor.liveness(), monitor.timeout())} {
  if (store) courier_.emplace(std::move(store));
  thread_ = std::thread([this] { run(); });
}

Watchdog::~Watchdog() {
  leaving_ = true;
  {
    const std::lock_guard lock(monitor_.mutex_);
    monitor_.wake_watchdog();
  }
  thread_.join();
}

void Watchdog::run() {
  Stopwatch stopwatch;
  for (double slept = 0;;) {
    if (leaving_ && !left_at_) {
      left_at_ = changed_at_ = evidence_.now;
      evidence_.gossip.leave();
    }
    if (!round_.valid()) send_round();
    if (round_.valid()) round_.wait_for(Seconds(std::min(evidence_.gossip.beat(), 0.1)));
    const double before = std::exchange(evidence_.now, stopwatch.read(slept));
    const bool answered = receive_round(evidence_.now - before);
    if (answered) evidence_.gossip.judge(peers_clock_, started_ && !left_at_);
    judge();
    if (may_end()) return;

    std::unique_lock lock(monitor_.mutex_);
    slept = round_.valid() ? 0 : sleep_time();
    monitor_.dozing_ = slept > kBusyPeriod;
    monitor_.wake_.wait_for(lock, Seconds(slept), [&] { return monitor_.woken_; });
    monitor_.dozing_ = false;
    if (std::exchange(monitor_.woken_, false)) changed_at_ = evidence_.now + slept;
  }
}

// The longer that nothing has changed, the less often it looks, so a wait of hours costs nothing.
double Watchdog::sleep_time() {
  const double beat = evidence_.gossip.beat();
  if (!courier_ || store_silence_ > 0) return beat;
  if (evidence_.gossip.has_news()) return 0;
  const bool urgent = left_at_ || std::ranges::any_of(monitor_.standings_, [](const auto& entry) {
                        return entry.second.waiters_ > 0;
                      });
  // Partners may be waiting for what it has just worked out.
  if (logs_changed_ && (urgent || !partners_.empty())) return 0;
  const bool busy = !partners_.empty() || std::ranges::any_of(monitor_.standings_, [](auto& entry) {
    return !entry.second.failed() && entry.second.log_.agreed() < entry.second.to_compare_;
  });
  if (!urgent && !busy) return beat;
  changed_at_ = std::min(changed_at_, evidence_.now);
  const double quiet = evidence_.now - changed_at_;
  return std::min(std::max(quiet / 8, urgent ? kUrgentPeriod : kBusyPeriod), beat);
}

std::string Watchdog::write_status() {
  proto::Status status;
  status.set_session(session_);
  evidence_.gossip.tell(status, evidence_.now);
  for (const auto& [id, inquiry] : inquiries_) {
    const Standing& standing = monitor_.standings_.at(id);
    if (!standing.failed()) inquiry.write(*status.add_logs());
  }
  if (left_at_) status.set_parting(monitor_.latest_failure_);
  farewell_sent_ = left_at_.has_value();
  return status.SerializeAsString();
}

void Watchdog::send_round() {
  Gossip& gossip = evidence_.gossip;
  std::unique_lock lock(monitor_.mutex_);
  partners_.clear();
  for (auto& [id, standing] : monitor_.standings_) {
    Inquiry& inquiry = inquiries_.try_emplace(id, standing).first->second;
    const bool open = inquiry.begin(evidence_.now);
    const bool changed = inquiry.take_change();
    if (!open && !changed && !left_at_) continue;
    for (const std::int32_t partner : standing.log_.partners()) {
      if (open) partners_.insert(partner);
      if (changed || left_at_) readers_.insert(partner);
    }
    logs_changed_ = logs_changed_ || changed;
  }
  if (!courier_ || store_is_closed_) return;

  std::optional<std::string> status;
  std::vector<std::int32_t> readers;
  if (logs_changed_ || gossip.is_due(evidence_.now)) {
    status = write_status();
    readers_.insert(gossip.contacts().begin(), gossip.contacts().end());
    readers.assign(readers_.begin(), readers_.end());
    // Should one of these be lost by the next status, that tells it so when it wakes.
    readers_ = {gossip.contacts().begin(), gossip.contacts().end()};
  }
  if (std::exchange(logs_changed_, false)) changed_at_ = evidence_.now;
  lock.unlock();

  std::set<std::int32_t> wanted = partners_;
  wanted.insert(gossip.contacts().begin(), gossip.contacts().end());
  store_requests_ += std::ssize(wanted) + (status ? 1 : 0);
  // One that has heard other news has other contacts, and may not be sending to this process.
  round_ = courier_->send([=, self = self_, late = gossip.late(peers_clock_)](Store& store) {
    for (const std::int32_t process : late) store.request(status_key(process), process);
    if (status) store.set_for(status_key(self), *status, readers);
    Statuses statuses;
    for (const std::int32_t process : wanted) {
      if (auto bytes = store.get(status_key(process))) statuses[process] = std::move(*bytes);
    }
    return statuses;
  });
}

bool Watchdog::receive_round(double seconds) {
  if (!courier_) return false;
  store_silence_ += seconds;
  bool answered = false;
  try {
    if (round_.valid() && round_.wait_for(Seconds(0)) == std::future_status::ready) {
      const Statuses statuses = round_.get();
      peers_clock_ += seconds;
      store_silence_ = 0;
      store_error_.clear();
      answered = true;
      hear(statuses);
    }
  } catch (const std::exception& error) {
    store_error_ = error.what();
    store_is_closed_ = dynamic_cast<const StoreClosed*>(&error) != nullptr;
  }
  evidence_.store_is_lost = store_is_closed_ || store_silence_ > monitor_.liveness();
  evidence_.store_trouble.clear();
  if (evidence_.store_is_lost || store_silence_ > Gossip::kMissedBeats * evidence_.gossip.beat()) {
    evidence_.store_trouble = fmt::format(
        "the job's store is lost ({}), so no rank can be watched",
        !store_error_.empty() ? store_error_
                              : fmt::format("it has not answered for {:.1f} s", store_silence_));
  }
  return answered;
}

void Watchdog::hear(const Statuses& statuses) {
  for (const auto& [process, bytes] : statuses) {
    proto::Status status;
    if (status.ParseFromString(bytes) && status.session() == session_ &&
        evidence_.gossip.hear(process, status, peers_clock_)) {
      evidence_.statuses[process] = std::move(status);
    }
  }
}

void Watchdog::judge() {
  Gossip& gossip = evidence_.gossip;
  std::unique_lock lock(monitor_.mutex_);
  const Gossip::News news = gossip.take_news();
  for (const std::int32_t process : news.lost) {
    monitor_.lose(process, {Failure::Kind::kTimeout,
                            describe_silence(monitor_.topology(), process, monitor_.liveness())});
  }
  for (const auto& [id, failure] : news.broken) monitor_.hear_broken(id, failure);
  for (const std::int32_t process : news.left) {
    monitor_.left_.insert(process);
    evidence_.left_at[process] = evidence_.now;
  }
  for (auto& [id, standing] : monitor_.standings_) {
    const std::uint64_t version = standing.log_.version();
    inquiries_.try_emplace(id, standing).first->second.conclude(evidence_);
    logs_changed_ = logs_changed_ || standing.log_.version() != version;
  }
  monitor_.store_is_lost_ = evidence_.store_is_lost;
  monitor_.retire();
  for (const auto& [id, failure] : std::exchange(monitor_.to_announce_, {})) {
    gossip.announce(id, failure, peers_clock_);
  }
  const std::vector<std::function<void()>> aborts = std::exchange(monitor_.to_abort_, {});
  lock.unlock();
  for (const auto& abort : aborts) abort();
}

// The store may live in this process, or deliver only while it runs.
bool Watchdog::may_end() {
  if (!left_at_) return false;
  if (!courier_ || evidence_.store_is_lost || evidence_.now - *left_at_ > kLinger) return true;
  if (!farewell_sent_ || round_.valid() || store_silence_ > 0) return false;
  const Gossip& gossip = evidence_.gossip;
  const auto knows = [&](std::int32_t reader) {
    const proto::Status& status = evidence_.statuses[reader];
    return gossip.is_suspect(reader) || ranges_contain(status.left(), self_) ||
           ranges_contain(status.lost(), self_);
  };
  return std::ranges::all_of(gossip.contacts(), knows);
}

}  // namespace shardmesh
