#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "shardmesh/checkpoint/save/draft.h"
#include "shardmesh/checkpoint/save/source.h"
#include "shardmesh/checkpoint/team.h"

namespace shardmesh::checkpoint {

/// What the members of a save have agreed on. Each says what it was given. The leader checks that
/// together they have every tensor whole, and decides which copy of each is stored.
struct Agreement {
  /// The places among this process's tensors of those that it helps to write.
  std::vector<std::size_t> own;
  bool replicas_differ = false;
  std::vector<std::string> warnings;

  // Only the leader has these.
  std::vector<std::pair<std::string, std::string>> ties;  ///< As `add_ties` takes them.
  std::vector<StoredValue> values;
};

/// What one member was given. The tensors are sorted by name, and are those of the `source`.
struct Claimant {
  std::vector<Placed> placed;
  std::vector<DTensor> tensors;
  std::vector<StoredValue> values;
  std::optional<Source> source;
};

/// Two steps of the team, the first of which starts with `prepare`. It compares all of each
/// replica if `in_full`.
Agreement agree(Team& team, const std::function<void()>& prepare, Claimant& claimant, bool in_full);

}  // namespace shardmesh::checkpoint
