#include "shardmesh/collectives/nccl/roster.h"

#include <algorithm>

namespace shardmesh::nccl {

std::optional<Roster::Ballot> Roster::ballot(Group group) const {
  if (residents_.contains(group)) return std::nullopt;
  if (guests_.contains(group)) return Ballot::kHasIt;
  return residents_.size() < kMostResidents ? Ballot::kHasRoom : Ballot::kIsFull;
}

Roster::Outcome Roster::count(const std::vector<Ballot>& ballots) {
  const auto all = [&](Ballot b) { return std::ranges::count(ballots, b) == std::ssize(ballots); };
  if (all(Ballot::kHasIt)) return Outcome::kReuse;
  return all(Ballot::kHasRoom) ? Outcome::kNewResident : Outcome::kNewGuest;
}

std::vector<Roster::Group> Roster::follow(Group group, Outcome outcome) {
  std::vector<Group> closing;
  if (outcome != Outcome::kReuse && guests_.erase(group) > 0) closing.push_back(group);
  if (outcome == Outcome::kNewGuest && guests_.size() == kMostGuests) {
    const auto oldest = std::ranges::min_element(guests_, {}, [](auto& g) { return g.second; });
    closing.push_back(guests_.extract(oldest).key());
  }
  if (outcome == Outcome::kNewResident) {
    residents_.insert(group);
  } else {
    guests_[group] = ++uses_;
  }
  return closing;
}

void Roster::keep_for_good(Group group) {
  guests_.erase(group);
  residents_.insert(group);
}

void Roster::forget(Group group) {
  guests_.erase(group);
  residents_.erase(group);
}

}  // namespace shardmesh::nccl
