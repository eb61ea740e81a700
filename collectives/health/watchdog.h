#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "shardmesh/collectives/health/inquiry.h"
#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/store/courier.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {

/// A thread that posts this process's status, reads a few peers', and tells the Monitor what they
/// mean. It never blocks, on the store, CUDA or an interpreter, so it can always end others' waits.
class Watchdog {
 public:
  /// With no store it looks only at the links.
  Watchdog(Monitor& monitor, std::shared_ptr<Store> store, std::uint64_t session);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  /// Tells the peers that this process has left, and stops. It takes at most a few seconds.
  ~Watchdog();

  /// Call once every process is known to have a watchdog. Until then none can be lost.
  void all_have_started() { started_ = true; }
  /// How many times it has read or written the store.
  std::int64_t store_requests() const { return store_requests_; }

 private:
  using Statuses = std::map<std::int32_t, std::string>;

  void run();
  /// Starts the store's part of a round.
  void send_round();
  /// Returns whether the store has answered.
  bool receive_round(double seconds);
  void hear(const Statuses& statuses);
  void judge();
  std::string write_status();
  bool may_end();
  double sleep_time();

  Monitor& monitor_;
  std::uint64_t session_;
  std::int32_t self_;
  std::optional<Courier> courier_;
  std::atomic<bool> started_{false};
  std::atomic<bool> leaving_{false};
  std::atomic<std::int64_t> store_requests_{0};

  Evidence evidence_;
  std::map<std::uint64_t, Inquiry> inquiries_;
  std::future<Statuses> round_;
  std::set<std::int32_t> partners_;  // In the communicators that have open calls.
  std::set<std::int32_t> readers_;   // Of the next status, besides the usual ones.
  bool logs_changed_ = false;

  double peers_clock_ = 0;  // Stands still while the store does, which is no fault of theirs.
  double store_silence_ = 0;
  std::string store_error_;
  bool store_is_closed_ = false;
  double changed_at_ = 0;
  std::optional<double> left_at_;
  bool farewell_sent_ = false;

  std::thread thread_;
};

}  // namespace shardmesh
