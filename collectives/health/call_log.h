#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardmesh/collectives/operation.h"

namespace shardmesh {

namespace proto {
class Log;
}

/// This process's calls on one communicator, until all members are known to have made the same. It
/// does no I/O, and threads may not share it.
///
/// Most links *confirm* a call as it starts. For the others, each member compares its log with
/// those of at most 15 *partners*. The first 8 members are each other's, and the rest hang below
/// them in trees with 8 branches. A member vouches for those below it, and the verdict comes back
/// down.
class CallLog {
 public:
  static constexpr std::size_t kBranches = 8;

  struct Call {
    OperationPtr operation;
    std::optional<double> since;  ///< For the watchdog, which notes when it first saw it.
  };
  /// The first pair of calls that differ.
  struct Dispute {
    std::int32_t partner;
    std::uint64_t number;  ///< From 1.
    OperationPtr mine;
    std::string theirs;
    std::optional<std::vector<std::string>> their_names;  ///< Once it has seen the dispute too.
  };

  CallLog(std::span<const std::int32_t> members, std::int32_t self);

  void add(OperationPtr operation);
  /// Of all the calls so far, for a link to compare.
  std::uint64_t fingerprint() const { return fingerprint_; }
  /// Notes that every member has the same fingerprint.
  void confirm() { agree(count()); }

  std::uint64_t count() const { return agreed_ + open_.size(); }
  /// How many of the first calls every member has made alike.
  std::uint64_t agreed() const { return agreed_; }
  /// Goes up with each change to what `write` gives.
  std::uint64_t version() const { return version_; }

  std::vector<std::int32_t> partners() const;
  void write(proto::Log& out) const;
  void read(std::int32_t partner, const proto::Log& theirs);

  const std::optional<Dispute>& dispute() const { return dispute_; }
  /// The earliest call that `partner` is not known to have made; null if there is none.
  const Call* awaited_from(std::int32_t partner) const;
  void note_time(double now);

 private:
  struct Partner {
    std::uint64_t count = 0;
    std::uint64_t vouched = 0;  // Alike here, there, and on all below it.
    bool is_child = false;
  };

  void agree(std::uint64_t count);
  std::uint64_t vouched_by_all(bool only_children) const;

  std::map<std::int32_t, Partner> partners_;
  bool is_on_top_;
  std::deque<Call> open_;
  std::uint64_t agreed_ = 0;
  std::uint64_t fingerprint_ = 0;
  std::uint64_t version_ = 0;
  std::optional<Dispute> dispute_;
};

}  // namespace shardmesh
