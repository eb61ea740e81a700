#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "shardmesh/collectives/operation.h"

namespace shardmesh {

namespace proto {
class Status;
}

/// Compares this process's calls with each peer's. For every pair of processes, the calls that
/// involve both must be the same, in the same order; so groups may work apart. It does no I/O, and
/// threads may not share it.
class Ledger {
 public:
  struct Call {
    std::uint64_t number;  ///< In its caller's log.
    OperationPtr operation;
    double time = 0;
  };
  /// The first pair of calls that differ.
  struct Mismatch {
    std::int32_t peer;
    std::uint64_t shared_calls;  ///< How many agreed before.
    OperationPtr mine;
    OperationPtr theirs;
  };

  Ledger(std::int32_t self, std::int32_t size) : self_(self), peers_(size) {}

  void add(OperationPtr operation, double time);
  void write(proto::Status& status) const;
  /// Returns whether the peer had new calls.
  bool read(std::int32_t peer, const proto::Status& status);
  /// Stops waiting for a peer that is lost.
  void forget(std::int32_t peer);

  const std::optional<Mismatch>& mismatch() const { return mismatch_; }
  /// How many of the first calls every member has made alike.
  std::uint64_t num_agreed() const;
  /// The earliest call of this process that `peer` has yet to make; null if there is none.
  const Call* awaited_from(std::int32_t peer) const {
    return peers_[peer].mine.empty() ? nullptr : &peers_[peer].mine.front();
  }

 private:
  struct Peer {
    std::deque<Call> mine;
    std::deque<OperationPtr> theirs;
    std::uint64_t shared_calls = 0;
    std::uint64_t read_by_me = 0;
    std::uint64_t read_by_them = 0;
  };
  void match(std::int32_t peer);

  std::int32_t self_;
  std::vector<Peer> peers_;
  std::deque<OperationPtr> unread_;
  std::uint64_t num_calls_ = 0;
  std::optional<Mismatch> mismatch_;
};

}  // namespace shardmesh
