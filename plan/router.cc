#include "shardmesh/plan/router.h"

#include <algorithm>

namespace shardmesh {
namespace {

/// The run of members that agree with `slot` on `key`, a prefix of the slots' order.
template <class Key>
Members matching(Members members, const Slot& slot, Key key) {
  const auto wanted = key(slot);
  if (members.size() == 1) return key(members[0].slot) == wanted ? members : Members();
  const auto first = std::partition_point(members.begin(), members.end(),
                                          [&](const Member& m) { return key(m.slot) < wanted; });
  const auto last = std::partition_point(first, members.end(),
                                         [&](const Member& m) { return key(m.slot) == wanted; });
  return {first, last};
}

Members on_process(Members members, const Slot& slot) {
  return matching(members, slot, [](const Slot& s) { return std::pair(s.host, s.rank.process); });
}

}  // namespace

Members on_device(Members members, const Slot& slot) {
  return matching(members, slot, [](const Slot& s) { return s; });
}

Members on_rank(Members members, const Slot& slot) {
  return matching(members, slot, [](const Slot& s) { return std::pair(s.host, s.rank); });
}

Members on_host(Members members, const Slot& slot) {
  return matching(members, slot, [](const Slot& s) { return s.host; });
}

Members nearest_to(Members members, const Slot& slot) {
  Members near = on_process(members, slot);
  if (near.empty()) near = on_host(members, slot);
  return near.empty() ? members : near;
}

Router::Router(const Move& move)
    : move_(move),
      tilings_{Tiling::of_source(move), Tiling::of_destination(move)},
      plain_(is_plain(move, tilings_)),
      same_placement_(move.from.placement == move.to.placement),
      one_needer_(tilings_[kTo].holders_bound() == 1),
      holders_(num_operands()) {}

void Router::list(SideIndex side, const Cell& cell, std::int64_t pending,
                  std::vector<Member>& out) const {
  const Tiling& tiling = tilings_[side];
  const Placement& placement = (side == kFrom ? move_.from : move_.to).placement;
  const auto multiply = [&](std::int64_t count, const auto& offset) {
    const std::size_t before = out.size();
    for (std::int64_t k = 1; k < count; ++k) {
      const auto shift = static_cast<std::int32_t>(offset(k));
      for (std::size_t i = 0; i < before; ++i) out.push_back({{}, out[i].position + shift});
    }
  };
  out.assign(1, {{},
                 static_cast<std::int32_t>(first_position(side, cell) +
                                           tiling.pending.offset_of(pending))});
  for (std::size_t d = 0; d < tiling.dims.size(); ++d) {
    const Partition& dim = tiling.dims[d];
    const Range twins = dim.twins(cell.places[side][d].segment, cell.places[side][d].piece);
    multiply(twins.size(), [&](std::int64_t k) {
      return dim.position_of(twins.start + k) - dim.position_of(twins.start);
    });
  }
  multiply(tiling.replicas.size(), [&](std::int64_t k) { return tiling.replicas.offset_of(k); });
  for (Member& member : out) member.slot = placement[member.position];
  std::erase_if(out, [](const Member& m) { return !m.slot.present(); });
  if (out.size() > 1) {
    std::sort(out.begin(), out.end(), [](const auto& a, const auto& b) { return a.slot < b.slot; });
  }
}

const Holders& Router::holders(const Cell& cell, std::int64_t operand) {
  if (const std::pair tile(cell.tile[kFrom], cell.carried); tile != held_tile_) {
    held_tile_ = tile;
    listed_.assign(holders_.size(), 0);
  }
  Holders& holders = holders_[operand];
  if (listed_[operand] == 0) {
    listed_[operand] = 1;
    list(kFrom, cell, operand, holders.members);
    if (holders.members.size() > 1) order_queue(cell, holders);
  }
  return holders;
}

Members Router::needers(const Cell& cell) {
  const std::int64_t pending = value_coordinate(cell);
  if (one_needer_) {
    list(kTo, cell, pending, only_needer_);
    return only_needer_;
  }
  const auto [found, added] = needers_.try_emplace({cell.tile[kTo], cell.carried, pending});
  if (added) list(kTo, cell, pending, found->second);
  return found->second;
}

std::optional<std::int64_t> Router::destination_position(const Member& holder) const {
  if (same_placement_) return holder.position;
  return move_.to.placement.find(holder.slot);
}

// The value goes where a device that holds it already lies, so entering a pending sum along an
// axis that was split or replicated moves nothing.
std::int64_t Router::value_coordinate(const Cell& cell) const {
  const AxisSet& pending = tilings_[kTo].pending;
  // With one source device the coordinate is fixed: `distribute` plans in each process alone, and
  // all must choose the same whichever device their own arrays are on.
  if (pending.size() == 1 || move_.from.placement.size() == 1) return 0;
  const std::int64_t first = first_position(kFrom, cell);
  const std::optional<std::int64_t> position =
      destination_position({move_.from.placement[first], static_cast<std::int32_t>(first)});
  return position ? pending.index_of(*position) : 0;
}

bool Router::covers(const Cell& cell, std::int64_t position) const {
  const Tiling& to = tilings_[kTo];
  for (std::size_t d = 0; d < to.dims.size(); ++d) {
    const Range twins = to.dims[d].twins(cell.places[kTo][d].segment, cell.places[kTo][d].piece);
    const std::int64_t piece = to.dims[d].piece_of(position);
    if (piece < twins.start || piece >= twins.stop) return false;
  }
  return to.carried.index_of(position) == cell.carried;
}

bool Router::gets_identity(const Cell& cell, std::int64_t position) const {
  const AxisSet& pending = tilings_[kTo].pending;
  return pending.size() > 1 && covers(cell, position) &&
         pending.index_of(position) != value_coordinate(cell);
}

// The destination devices that need any of a source tile form a queue, which its holders serve in
// turn. Needers that are holders leave the queue, or the turns would fall unevenly.
void Router::order_queue(const Cell& cell, Holders& holders) const {
  const Tiling& to = tilings_[kTo];
  holders.reach.clear();
  for (std::size_t d = 0; d < to.dims.size(); ++d) {
    const Partition& dim = to.dims[d];
    if (!plain_) {
      holders.reach.push_back({0, dim.num_pieces()});
      continue;
    }
    const Place place = cell.places[kFrom][d];
    const Range tile = tilings_[kFrom].dims[d].range(place.segment, place.piece);
    const std::int64_t segment = dim.segment_at(tile.start);
    if (segment != dim.segment_at(tile.stop - 1)) {
      holders.reach.push_back({0, dim.num_pieces()});
    } else {
      holders.reach.push_back({dim.piece_at(segment, tile.start),
                               dim.twins(segment, dim.piece_at(segment, tile.stop - 1)).stop});
    }
  }
  holders.self_served.clear();
  const std::int64_t pending = value_coordinate(cell);
  for (const Member& member : holders.members) {
    const std::optional<std::int64_t> position = destination_position(member);
    if (!position || to.carried.index_of(*position) != cell.carried ||
        to.pending.index_of(*position) != pending) {
      continue;
    }
    const std::int64_t place = place_in_queue(holders, *position);
    if (place >= 0) holders.self_served.push_back(place);
  }
  std::sort(holders.self_served.begin(), holders.self_served.end());
}

std::int64_t Router::place_in_queue(const Holders& holders, std::int64_t position) const {
  const Tiling& to = tilings_[kTo];
  std::int64_t place = 0;
  for (std::size_t d = 0; d < holders.reach.size(); ++d) {
    const Range reach = holders.reach[d];
    const std::int64_t piece = to.dims[d].piece_of(position);
    if (piece < reach.start || piece >= reach.stop) return -1;
    place = place * reach.size() + piece - reach.start;
  }
  return place * to.replicas.size() + to.replicas.index_of(position);
}

const Member& Router::nearest(const Holders& holders, Members needers, const Member& needer) const {
  const Members all = holders.members;
  if (all.size() == 1) return all[0];
  if (const Members own = on_device(all, needer.slot); !own.empty()) return own[0];
  Members pool = on_rank(all, needer.slot);
  Members asking(&needer, 1);
  if (pool.empty()) {
    asking = on_rank(needers, needer.slot);
    pool = nearest_to(all, needer.slot);
  }
  std::int64_t turn = place_in_queue(holders, asking[0].position);
  const auto& skipped = holders.self_served;
  turn -= std::lower_bound(skipped.begin(), skipped.end(), turn) - skipped.begin();
  return pool[turn / std::ssize(asking) % std::ssize(pool)];
}

Feed Router::feed(const Cell& cell, const Holders& holders, Members needers,
                  const Member& needer) const {
  if (!on_host(holders.members, needer.slot).empty()) {
    return {&nearest(holders, needers, needer), nullptr};
  }
  // Cells take turns over the host's ranks, and so over its network ports.
  const Members neighbours = on_host(needers, needer.slot);
  const std::int64_t turn = num_operands() > 1 ? holders.members[0].position : cell.tile[kFrom];
  const Member& entry = on_rank(neighbours, neighbours[turn % std::ssize(neighbours)].slot)[0];
  return {&nearest(holders, needers, entry), &entry};
}

Range Router::slice(const Cell& cell, Members needers, Members owners) {
  const std::int64_t size = cell.num_elements();
  const std::int64_t parts = std::ssize(needers);
  const std::int64_t grain = size / parts >= kCutGrain * kCutGrain ? kCutGrain : 1;
  const std::int64_t first = owners.data() - needers.data();
  return {cut(size, first, parts, grain), cut(size, first + std::ssize(owners), parts, grain)};
}

}  // namespace shardmesh
