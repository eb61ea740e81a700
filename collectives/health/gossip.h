#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "shardmesh/collectives/health/failure.h"

namespace shardmesh {

namespace proto {
class Status;
}

/// One process's view of who is alive, at a cost that does not grow with the job. It does no I/O
/// and has no clock, and threads may not share it.
///
/// At each beat a process posts its status, and reads those of its *contacts*, which read its own.
/// It declares a contact lost after `liveness` seconds without a new heartbeat, and its status
/// repeats all the news that it has read.
///
/// Of M live processes, number i has the contacts 2i, 2i + 1, i / 2 and (i + M) / 2, modulo M. In
/// that graph, de Bruijn's, news reaches all within log2(M) hops. It also has i - 1 and i + 1, so
/// that a job stays connected when a far larger one that it has joined dies whole.
class Gossip {
 public:
  static constexpr std::int32_t kMostContacts = 6;
  /// A contact that misses this many heartbeats is a *suspect*. That fails nothing, but an error
  /// with no other known cause names it.
  static constexpr double kMissedBeats = 5;

  struct News {
    std::vector<std::int32_t> lost;
    std::vector<std::int32_t> left;
    std::vector<std::pair<std::uint64_t, Failure>> broken;  ///< By communicator.
  };

  /// `timeout` is that of calls, within which a suspect must be known.
  Gossip(std::int32_t self, std::int32_t size, double liveness, double timeout);

  /// Seconds between heartbeats.
  double beat() const { return beat_; }
  /// Seconds in which every process hears of one that has fallen silent.
  double time_to_suspect() const { return (kMissedBeats + hops_ + 1) * beat_; }
  const std::vector<std::int32_t>& contacts() const { return contacts_; }
  /// The contacts whose next heartbeat is overdue.
  std::vector<std::int32_t> late(double now) const;

  /// Takes the status of any process. Returns whether it is new, and counts.
  bool hear(std::int32_t process, const proto::Status& status, double now);
  /// Ends a round of reading. Until all have `started`, silence loses nobody.
  void judge(double now, bool started = true);
  void announce(std::uint64_t communicator, const Failure& failure, double now);
  void leave();

  /// For its contacts.
  bool has_news() const { return changed_; }
  /// Whether the next status is.
  bool is_due(double now) const { return changed_ || now - told_at_ >= beat_ * kEarliestBeat; }
  void tell(proto::Status& status, double now);
  /// What has been learnt since the last call.
  News take_news() { return std::exchange(news_, {}); }

  bool is_gone(std::int32_t process) const {
    return lost_.contains(process) || left_.contains(process);
  }
  bool is_suspect(std::int32_t process) const { return suspects_.contains(process); }
  /// A few of them, with the seconds of their silence.
  std::vector<std::pair<std::int32_t, double>> suspects() const;

 private:
  static constexpr double kEarliestBeat = 0.9;

  struct Suspicion {
    std::int32_t hops;
    double silence;
  };
  using Suspects = std::map<std::int32_t, Suspicion>;
  struct Heard {
    std::uint64_t heartbeat = 0;
    double at = 0;
    Suspects suspects;
  };
  struct Breakage {
    Failure failure;
    double known_at;
  };

  void depart(std::int32_t process, bool cleanly);
  void choose_contacts(double now);

  std::int32_t self_;
  std::int32_t size_;
  double liveness_;
  double beat_;
  std::int32_t hops_ = 2;  // The most that news takes, with one to spare for a way round.

  std::vector<std::int32_t> contacts_;
  std::size_t gone_when_chosen_ = 0;
  std::map<std::int32_t, Heard> heard_;
  std::set<std::int32_t> lost_;
  std::set<std::int32_t> left_;
  Suspects suspects_;
  std::set<std::uint64_t> broken_;
  std::map<std::uint64_t, Breakage> recently_broken_;
  News news_;

  std::uint64_t heartbeat_ = 0;
  double told_at_ = 0;
  bool changed_ = true;
};

}  // namespace shardmesh
