#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "shardmesh/sync/data/stock.h"

namespace shardmesh::sync {

/// A stock whose values stay as they are until the offer is withdrawn. An offer never comes back,
/// so one that is held after a reading was held throughout it. That is what rules out a torn
/// version.
class Offer {
 public:
  /// `timeout` is that of its owner, in seconds.
  Offer(std::shared_ptr<const Stock> stock, std::shared_ptr<const wire::Copy> catalogue,
        double timeout)
      : stock_(std::move(stock)), catalogue_(std::move(catalogue)), timeout_(timeout) {}

  const Stock& stock() const { return *stock_; }
  /// Only a subscriber's has one.
  const wire::Copy* catalogue() const { return catalogue_.get(); }

  double timeout() const { return timeout_; }

  /// Throws CommunicationError once it is withdrawn.
  void check() const;
  /// Likewise. Until the result is dropped, the stock's memory stays as it is.
  std::shared_lock<std::shared_mutex> use();
  /// Returns when nobody in this process uses the stock.
  void withdraw();

 private:
  std::shared_ptr<const Stock> stock_;
  std::shared_ptr<const wire::Copy> catalogue_;
  double timeout_;
  std::atomic<bool> withdrawn_{false};
  std::shared_mutex users_;
};

/// The offers of one process. A subscriber's goes through all the stages, so that its neighbours
/// can wait for it; a publisher's is held at once. Threads may share it.
class Offers {
 public:
  enum class Stage : std::uint8_t { kPromised, kListed, kHeld };

  /// `offer` is null while it is only promised.
  void set(std::uint64_t id, Stage stage, std::shared_ptr<Offer> offer);
  void withdraw_all_but(std::uint64_t id);

  /// Waits a little for an offer to reach `stage`, and returns null if it has not. Throws
  /// CommunicationError if it never will.
  std::shared_ptr<Offer> await(std::uint64_t id, Stage stage);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, std::pair<Stage, std::shared_ptr<Offer>>> all_;
};

}  // namespace shardmesh::sync
