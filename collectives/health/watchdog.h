#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/store.h"

namespace shardmesh {

/// A thread that publishes this process's calls and heartbeat, reads the peers', and tells the
/// Monitor when they disagree, fail, leave early or fall silent.
class Watchdog {
 public:
  /// Both are called on the watchdog's thread, and must not block.
  struct Hooks {
    std::function<std::string()> link_error;  ///< Empty while all is well.
    std::function<void()> abort;              ///< Called once, after a failure.
  };

  /// With no store it only runs the hooks. Returns when every peer has been heard.
  Watchdog(const std::shared_ptr<Monitor>& monitor, const std::shared_ptr<Store>& store,
           std::uint64_t session, Hooks hooks);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  /// Tells the peers that this process has left, and stops. It takes at most a few seconds.
  ~Watchdog();

 private:
  class Loop;
  void stop() noexcept;

  std::shared_ptr<Loop> loop_;
};

}  // namespace shardmesh
