#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

namespace shardmesh::nccl {

/// Bounds the NCCL communicators of one process, each of which takes memory and some of a switch's
/// few multicast slots. It does no I/O.
///
/// A process cannot close a communicator alone, or its peers would queue work on it and hang. So
/// the first few are *residents*, which stay and cost nothing to use. Any other is a *guest*: a
/// process may close it at any time, because before each use its members vote on whether all still
/// have it. A new communicator is a resident only if all its members have room.
class Roster {
 public:
  /// Stands for some processes in one order, and the communicator of the library's that they serve.
  using Group = std::uint64_t;
  static constexpr std::size_t kMostResidents = 16;
  static constexpr std::size_t kMostGuests = 4;

  enum class Ballot : char { kHasIt = 'h', kHasRoom = 'r', kIsFull = 'f' };
  enum class Outcome : char { kReuse = 'u', kNewResident = 'r', kNewGuest = 'g' };

  /// Nothing for a resident, which needs no vote.
  std::optional<Ballot> ballot(Group group) const;
  static Outcome count(const std::vector<Ballot>& ballots);
  /// Returns the groups whose communicators must be closed first; `group` may be among them.
  std::vector<Group> follow(Group group, Outcome outcome);

  bool is_guest(Group group) const { return guests_.contains(group); }
  /// For a group in a captured graph, which may be replayed at any time. All its members do this.
  void keep_for_good(Group group);
  /// For a group that will never be used again.
  void forget(Group group);

 private:
  std::set<Group> residents_;
  std::map<Group, std::uint64_t> guests_;  // With the number of their last use.
  std::uint64_t uses_ = 0;
};

}  // namespace shardmesh::nccl
