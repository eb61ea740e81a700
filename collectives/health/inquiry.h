#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "shardmesh/collectives/health/gossip.h"
#include "shardmesh/collectives/health/standing.h"
#include "shardmesh/collectives/status.pb.h"

namespace shardmesh {

/// What a watchdog knows at the end of a round. Times are seconds since its start.
struct Evidence {
  Gossip gossip;
  double now = 0;
  std::map<std::int32_t, proto::Status> statuses;  ///< The latest of each peer that was read.
  std::map<std::int32_t, double> left_at;          ///< When it heard of each that has left.
  std::string store_trouble;                       ///< In words, while the store is silent.
  bool store_is_lost = false;
};

/// The watchdog's look into one communicator: whether its calls are agreed, and if they are stuck,
/// whose fault that is. It does no I/O. Hold the monitor's mutex to use it.
class Inquiry {
 public:
  explicit Inquiry(Standing& standing) : standing_(standing) {}

  /// Begins a round. Returns whether the partners' statuses are needed.
  bool begin(double now);
  /// Ends it, and may fail the communicator.
  void conclude(const Evidence& evidence);
  void write(proto::Log& log) const;
  /// Whether that would give something new, since the last call.
  bool take_change();

 private:
  void compare(const Evidence& evidence);
  void settle_dispute(const Evidence& evidence);
  void check_order(std::int32_t partner, const CallLog::Call& call, const Evidence& evidence);
  /// Returns what is known of the partners that have not made a call.
  std::string find_laggards(const Evidence& evidence, bool& overdue);
  void weigh_symptom(const Evidence& evidence, bool has_suspects);
  void fail(Failure::Kind kind, std::string message);

  Standing& standing_;
  bool is_open_ = false;
  std::uint64_t count_before_ = 0;
  std::uint64_t version_taken_ = 0;
  std::optional<double> dispute_at_;
  std::optional<double> symptom_at_;
};

}  // namespace shardmesh
