#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "shardmesh/plan/cells.h"

namespace shardmesh {

/// A device that holds or needs a cell.
struct Member {
  Slot slot;
  std::int32_t position;
};

/// Members sorted by slot, so those of a host, a process or a rank are consecutive.
using Members = std::span<const Member>;

Members on_device(Members members, const Slot& slot);
Members on_rank(Members members, const Slot& slot);
Members on_host(Members members, const Slot& slot);
/// Those that may send to `slot`: the members of its process, or else of its host, or else all.
Members nearest_to(Members members, const Slot& slot);

/// Calls `visit` with the members of each rank in turn.
template <class Visit>
void for_each_rank(Members members, Visit visit) {
  while (!members.empty()) {
    std::size_t count = 1;
    while (count < members.size() && members[count].slot.rank == members[0].slot.rank) ++count;
    visit(members.first(count));
    members = members.subspan(count);
  }
}

/// The devices that hold one tile of the source.
struct Holders {
  std::vector<Member> members;
  /// With several members: for each dimension, the destination pieces that the tile reaches.
  std::vector<Range> reach;
  /// With several members: the places in the queue of the needers that are holders themselves.
  std::vector<std::int64_t> self_served;
};

/// How a device gets a cell.
struct Feed {
  const Member* origin;  ///< The holder that the bytes come from.
  const Member* entry;   ///< If they cross hosts: the needer that takes them in for its host.
};

/// Decides who sends each cell of a Move to whom. Every answer is a function of the Move alone and
/// takes logarithmic time once a tile's devices are listed, so ranks agree without talking.
///
/// It caches, so threads may not share it. Results last until the next call about another cell.
class Router {
 public:
  explicit Router(const Move& move);

  const Tilings& tilings() const { return tilings_; }
  bool plain() const { return plain_; }
  /// The number of source components that combine into each element; 1 means a plain copy.
  std::int64_t num_operands() const { return tilings_[kFrom].pending.size(); }

  /// Whether every cell goes from one device to one device, so that there is nothing to decide.
  bool is_one_to_one() const {
    return one_needer_ && tilings_[kFrom].holders_bound() == 1 && num_operands() == 1 &&
           tilings_[kTo].pending.size() == 1;
  }
  /// The lowest position of a side that covers the cell.
  std::int64_t first_position(SideIndex side, const Cell& cell) const {
    const Tiling& tiling = tilings_[side];
    std::int64_t first = cell.carried > 0 ? tiling.carried.offset_of(cell.carried) : 0;
    for (std::size_t d = 0; d < cell.places[side].size(); ++d) {
      if (const auto piece = cell.places[side][d].piece) first += tiling.dims[d].position_of(piece);
    }
    return first;
  }

  const Holders& holders(const Cell& cell, std::int64_t operand);
  /// The devices that are to get the cell's value.
  Members needers(const Cell& cell);
  /// Whether the cell is in the shard at a destination position.
  bool covers(const Cell& cell, std::int64_t position) const;
  /// Whether a destination position covers the cell but gets the identity of a pending reduction.
  bool gets_identity(const Cell& cell, std::int64_t position) const;

  /// The nearest holder, taking turns among equals. Needers on a rank with no holder get the same.
  const Member& nearest(const Holders& holders, Members needers, const Member& needer) const;
  /// Likewise, but bytes enter a host only once.
  Feed feed(const Cell& cell, const Holders& holders, Members needers, const Member& needer) const;

  /// The elements, in the cell's row-major order, that a run of `needers` reduces.
  static Range slice(const Cell& cell, Members needers, Members owners);

 private:
  void list(SideIndex side, const Cell& cell, std::int64_t pending, std::vector<Member>& out) const;
  void order_queue(const Cell& cell, Holders& holders) const;
  std::int64_t place_in_queue(const Holders& holders, std::int64_t position) const;
  std::int64_t value_coordinate(const Cell& cell) const;
  std::optional<std::int64_t> destination_position(const Member& holder) const;

  const Move& move_;
  Tilings tilings_;
  bool plain_;
  bool same_placement_;
  bool one_needer_;  // Whether each tile of the destination has one device.
  // Cells come ordered by source tile, so only the latest one's holders are kept.
  std::pair<std::int64_t, std::int64_t> held_tile_ = {-1, -1};
  std::vector<Holders> holders_;
  std::vector<std::uint8_t> listed_;
  std::map<std::array<std::int64_t, 3>, std::vector<Member>> needers_;
  std::vector<Member> only_needer_;
};

}  // namespace shardmesh
