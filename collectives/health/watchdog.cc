#include "shardmesh/collectives/health/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "shardmesh/collectives/health/ledger.h"
#include "shardmesh/collectives/status.pb.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

using proto::Status;
using Seconds = std::chrono::duration<double>;

/// The watchdog fires a little early, so that its error, which names the rank, comes in time.
constexpr double kShareOfTimeout = 0.9;
/// A peer that misses this many heartbeats is a suspect.
constexpr double kMissedBeats = 5;
/// How long a leaving process stays for its peers to read its last status, in seconds.
constexpr double kLinger = 2;

std::string status_key(std::int32_t process) { return fmt::format("status.{}", process); }

/// "a", "a; b", or the first few and how many more.
std::string join_some(const std::vector<std::string>& parts) {
  constexpr std::ptrdiff_t kShown = 4;
  const auto end = parts.begin() + std::min(kShown, std::ssize(parts));
  return fmt::format("{}{}", fmt::join(parts.begin(), end, "; "),
                     end == parts.end() ? "" : fmt::format("; and {} more", parts.end() - end));
}

}  // namespace

class Watchdog::Loop {
 public:
  Loop(std::shared_ptr<Monitor> monitor, std::shared_ptr<Store> store, std::uint64_t session,
       Hooks hooks)
      : monitor_(std::move(monitor)),
        store_(std::move(store)),
        session_(session),
        hooks_(std::move(hooks)),
        self_(monitor_->topology().self),
        peers_(monitor_->topology().clients.size()),
        ledger_(self_, static_cast<std::int32_t>(peers_.size())),
        beat_(std::clamp(monitor_->timeout() / 20, 0.01, 0.5)) {}

  void run() {
    for (Clock::time_point last = Clock::now(); !may_end();) {
      // Time in which this process was itself suspended does not count against the peers.
      const Clock::time_point start = Clock::now();
      now_ += std::min(Seconds(start - last).count(), std::max(1.0, 2 * beat_));
      last = start;
      take_calls();
      if (store_) read_peers();
      judge();
      if (store_) publish();
      if (monitor_->failed() && hooks_.abort) std::exchange(hooks_.abort, nullptr)();
      sleep(Clock::now() - start);
    }
    // The store may call into an interpreter, which may be gone by the time this thread ends.
    store_.reset();
    hooks_ = {};
    ended = true;
  }

  Monitor& monitor() { return *monitor_; }

  std::atomic<bool> heard_all{false};
  std::atomic<bool> leaving{false};
  std::atomic<bool> ended{false};

 private:
  struct Peer {
    std::uint64_t heartbeat = 0;
    double heard_at = 0;
    Status::State state = Status::RUNNING;
    bool knows_i_stopped = false;
  };

  struct PeerFailure {
    std::int32_t process;
    Failure failure;
    bool affects_self;
  };

  std::string name(std::int32_t process) const { return rank_name(monitor_->topology(), process); }

  template <class Visit>
  void for_each_peer(Visit visit) {
    for (std::int32_t p = 0; p < std::ssize(peers_); ++p) {
      if (p != self_) visit(p, peers_[p]);
    }
  }

  bool is_silent(const Peer& peer) const {
    return peer.state == Status::RUNNING && now_ - peer.heard_at > kMissedBeats * beat_;
  }

  bool may_end() {
    if (!leaving) return false;
    if (!store_) return !monitor_->failed() || !hooks_.abort;
    if (!left_at_) return false;
    bool all_know = true;
    for_each_peer([&](std::int32_t, const Peer& peer) {
      all_know &= peer.state != Status::RUNNING || peer.knows_i_stopped || is_silent(peer);
    });
    return all_know || now_ - *left_at_ > kLinger;
  }

  void sleep(Seconds busy) {
    // A large job's statuses take long to read, so it reads them less often.
    const bool urgent = monitor_->waiters_on_peers_ > 0 || leaving;
    urgent_for_ = urgent ? urgent_for_ + 1 : 0;
    const double idle = std::min(std::max(0.02, 20 * busy.count()), beat_);
    std::unique_lock lock(monitor_->mutex_);
    monitor_->wake_.wait_for(lock, Seconds(urgent ? std::min(5e-5 * urgent_for_, idle) : idle),
                             [&] { return monitor_->woken_; });
    if (std::exchange(monitor_->woken_, false)) urgent_for_ = 0;
  }

  void take_calls() {
    // Read first: a call announced before leaving must be in the last status.
    leaving_seen_ = leaving;
    std::vector<OperationPtr> calls;
    {
      const std::lock_guard lock(monitor_->mutex_);
      calls.swap(monitor_->new_calls_);
    }
    changed_ |= !calls.empty();
    for (OperationPtr& call : calls) ledger_.add(std::move(call), now_);
  }

  void read_peers() {
    bool all = true;
    for_each_peer([&](std::int32_t process, Peer& peer) {
      try {
        if (peer.state == Status::RUNNING) read_peer(process, peer);
      } catch (const std::exception& error) {
        store_error_ = error.what();  // It counts as silence.
      }
      all &= peer.heartbeat > 0;
    });
    heard_all = all;
    monitor_->num_agreed_ = ledger_.num_agreed();
  }

  void read_peer(std::int32_t process, Peer& peer) {
    const std::optional<std::string> bytes = store_->get(status_key(process));
    Status status;
    if (!bytes || !status.ParseFromString(*bytes) || status.session() != session_ ||
        status.heartbeat() <= peer.heartbeat) {
      return;
    }
    const auto& stopped = status.stopped();
    peer = {status.heartbeat(), now_, status.state(),
            std::find(stopped.begin(), stopped.end(), self_) != stopped.end()};
    changed_ |= ledger_.read(process, status) || peer.state != Status::RUNNING;
    if (status.state() < Status::FAILED) return;
    const auto& affected = status.affected();
    peer_failures_.push_back(
        {process,
         {static_cast<Failure::Kind>(status.state() - Status::FAILED), status.failure()},
         std::find(affected.begin(), affected.end(), self_) != affected.end()});
  }

  void lose(std::int32_t process, const Failure& failure) {
    peers_[process].state = Status::FAILED;
    monitor_->lose(process, failure);
    ledger_.forget(process);  // Only now, or a call that the peer never made would seem agreed.
  }

  void judge() {
    if (monitor_->failed()) return;
    if (const auto& found = ledger_.mismatch()) {
      std::array sides = {std::pair(self_, found->mine), std::pair(found->peer, found->theirs)};
      std::sort(sides.begin(), sides.end());
      const bool look_alike = found->mine->description == found->theirs->description;
      return monitor_->fail(
          {Failure::Kind::kDisagreement,
           fmt::format(
               "ranks disagree on their operation number {}: {} called {}, but {} called {}{}",
               found->shared_calls + 1, name(sides[0].first), sides[0].second->description,
               name(sides[1].first), sides[1].second->description,
               look_alike ? ", with other devices, names or later tensors" : "")});
    }
    for (const PeerFailure& heard : std::exchange(peer_failures_, {})) {
      if (heard.affects_self) monitor_->fail(heard.failure);
      lose(heard.process, heard.failure);
    }

    std::vector<std::string> silent;
    std::vector<std::string> behind;
    std::vector<std::int32_t> gone;
    bool overdue = false;
    const double longest_wait = kShareOfTimeout * monitor_->timeout();
    for_each_peer([&](std::int32_t process, const Peer& peer) {
      const Ledger::Call* call = ledger_.awaited_from(process);
      if (call != nullptr && peer.state == Status::LEFT) {
        monitor_->fail(
            {Failure::Kind::kOther, fmt::format("{} left the job without calling {}", name(process),
                                                call->operation->description)});
      } else if (store_ && is_silent(peer)) {
        silent.push_back(fmt::format("{} has been silent for {:.1f} s (killed, frozen or cut off)",
                                     name(process), now_ - peer.heard_at));
        if (now_ - peer.heard_at > longest_wait) gone.push_back(process);
      } else if (call != nullptr && now_ - call->time > kMissedBeats * beat_) {
        behind.push_back(fmt::format("{} is alive, but for {:.1f} s has not called {}",
                                     name(process), now_ - call->time,
                                     call->operation->description));
        overdue = overdue || now_ - call->time > longest_wait;
      }
    });
    // Those behind are often only waiting for those silent.
    std::string diagnosis = join_some(silent.empty() ? behind : silent);
    if (!diagnosis.empty() && !store_error_.empty())
      diagnosis += "; the store said: " + store_error_;
    if (overdue) monitor_->fail({Failure::Kind::kTimeout, diagnosis});
    for (const std::int32_t process : gone) lose(process, {Failure::Kind::kTimeout, diagnosis});
    if (!monitor_->failed()) judge_links(diagnosis);
  }

  /// A link notices a dead peer before the heartbeats do, but cannot name it.
  void judge_links(const std::string& diagnosis) {
    const std::string error = hooks_.link_error();
    std::unique_lock lock(monitor_->mutex_);
    monitor_->diagnosis_ = diagnosis;
    if (monitor_->symptom_.empty()) monitor_->symptom_ = error;
    const std::string symptom = monitor_->symptom_;
    lock.unlock();
    if (symptom.empty()) return;
    if (!symptom_at_) symptom_at_ = now_;
    if (store_ && now_ - *symptom_at_ < (kMissedBeats + 1) * beat_) return;
    monitor_->fail(
        {Failure::Kind::kOther, fmt::format("{}{}on {}, {}", diagnosis,
                                            diagnosis.empty() ? "" : "; ", name(self_), symptom)});
  }

  void publish() {
    const bool failed = monitor_->failed();
    const bool stopped = failed || leaving_seen_;
    if (leaving_seen_ && !left_at_) left_at_ = now_;
    if (!changed_ && stopped == published_stop_ && now_ - published_at_ < beat_) return;
    Status status;
    status.set_session(session_);
    status.set_heartbeat(++heartbeat_);
    ledger_.write(status);
    for_each_peer([&](std::int32_t process, const Peer& peer) {
      if (peer.state != Status::RUNNING) status.add_stopped(process);
    });
    {
      const std::lock_guard lock(monitor_->mutex_);
      if (leaving_seen_) status.set_state(Status::LEFT);
      if (failed) {
        status.set_state(
            static_cast<Status::State>(Status::FAILED + static_cast<int>(monitor_->failure_.kind)));
        status.set_failure(monitor_->failure_.message);
        status.mutable_affected()->Add(monitor_->affected_.begin(), monitor_->affected_.end());
      }
    }
    try {
      store_->set(status_key(self_), status.SerializeAsString());
    } catch (const std::exception& error) {
      store_error_ = error.what();
      return;
    }
    changed_ = false;
    published_at_ = now_;
    published_stop_ = stopped;
  }

  std::shared_ptr<Monitor> monitor_;
  std::shared_ptr<Store> store_;
  std::uint64_t session_;
  Hooks hooks_;
  std::int32_t self_;
  std::vector<Peer> peers_;
  Ledger ledger_;
  double beat_;  // Seconds between heartbeats. Times below are seconds since the start.

  double now_ = 0;
  int urgent_for_ = 0;
  bool leaving_seen_ = false;
  std::optional<double> left_at_;
  std::optional<double> symptom_at_;
  std::vector<PeerFailure> peer_failures_;
  std::string store_error_;
  bool changed_ = true;
  std::uint64_t heartbeat_ = 0;
  double published_at_ = 0;
  bool published_stop_ = false;
};

Watchdog::Watchdog(const std::shared_ptr<Monitor>& monitor, const std::shared_ptr<Store>& store,
                   std::uint64_t session, Hooks hooks)
    : loop_(std::make_shared<Loop>(monitor, store, session, std::move(hooks))) {
  // Detached, because a store may block for ever, and nothing here may wait for that.
  std::thread([loop = loop_] { loop->run(); }).detach();
  if (!store) return;
  try {
    const auto started = [&] { return loop_->heard_all.load(); };
    monitor->wait("the other ranks to start", started, true);
  } catch (...) {
    stop();
    throw;
  }
}

Watchdog::~Watchdog() { stop(); }

void Watchdog::stop() noexcept {
  loop_->leaving = true;
  loop_->monitor().wake_watchdog();
  const auto deadline = Clock::now() + Seconds(kLinger + 1);
  while (!loop_->ended && Clock::now() < deadline) std::this_thread::sleep_for(Seconds(2e-4));
}

}  // namespace shardmesh
