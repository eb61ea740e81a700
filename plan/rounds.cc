#include "shardmesh/plan/rounds.h"

#include <algorithm>
#include <cmath>

#include "shardmesh/plan/strands.h"

namespace shardmesh {
namespace {

double real(std::int64_t value) { return static_cast<double>(value); }

/// What one piece can take beyond its exact share: a rounded cut, and padding before it and before
/// its message.
double slack(const StagingBound& bound, bool roomy) {
  const double each = roomy ? real(kCutGrain + 1) * bound.element_size + real(kStagingAlignment)
                            : 3 * bound.element_size;
  return bound.pieces * each;
}

bool stays_in_place(const Move& move) {
  const Placement& from = move.from.placement;
  const Placement& to = move.to.placement;
  if (num_elements(move.shape) == 0 || move.fills()) return true;
  if (from.ranks().size() == 1 && from.ranks() == to.ranks()) return true;
  return !move.mapping && from == to &&
         move.from.layout.portable_hash() == move.to.layout.portable_hash();
}

std::array<Load, 2> heaviest_loads(const Move& move, const Tilings& tilings) {
  const auto loads = count_loads(move, tilings);
  std::array<Load, 2> most;
  for (const SideIndex side : {kFrom, kTo}) {
    for (const Load& load : loads[side]) {
      most[side] = {std::max(most[side].elements, load.elements),
                    std::max(most[side].cells, load.cells)};
    }
  }
  return most;
}

/// For a plain move: at least what any position of one tiling has.
Load plain_load(const Tiling& own, const Tiling& other) {
  Load load{own.shard_bound(), 1};
  for (std::size_t d = 0; d < own.dims.size(); ++d) {
    const Partition& a = own.dims[d];
    const Partition& b = other.dims[d];
    load.cells *= std::min(real(a.size_bound()),
                           real(a.num_segments() - 1 + b.num_segments() * b.num_pieces()));
  }
  return load;
}

}  // namespace

StagingBound staging_bound(const Move& move) {
  if (stays_in_place(move)) return {};
  const Tilings tilings{Tiling::of_source(move), Tiling::of_destination(move)};
  const auto& [from, to] = tilings;
  const Placement& senders = move.from.placement;
  const Placement& receivers = move.to.placement;

  // What one rank holds and needs, in elements and in cells.
  const double own_sources = real(senders.most_positions_per_rank());
  const double own_destinations = real(receivers.most_positions_per_rank());
  const std::array<Load, 2> loads = is_plain(move, tilings)
                                        ? std::array{plain_load(from, to), plain_load(to, from)}
                                        : heaviest_loads(move, tilings);
  const double held = own_sources * loads[kFrom].elements;
  const double needed = own_destinations * loads[kTo].elements;
  const double cells_held = own_sources * loads[kFrom].cells;
  const double cells_needed = own_destinations * loads[kTo].cells;

  // One cell's needers are in at most `ranks` ranks. A holder serves those of its own host and one
  // for each other host, which relays to the rest.
  const double ranks = std::min(to.holders_bound(), real(std::ssize(receivers.ranks())));
  const double neighbours = real(receivers.most_ranks_per_host());
  const double customers = std::min(ranks, neighbours + real(receivers.num_hosts()));
  const bool one_host = senders.num_hosts() == 1 && receivers.num_hosts() == 1 &&
                        senders[0].host == receivers[0].host;
  const double relays = one_host ? 0 : std::min(ranks, neighbours) - 1;

  StagingBound bound;
  // Large pieces are staged once for all peers, and small ones once for each.
  const auto stage = [&](double elements, DType dtype, double pieces, double peers) {
    if (peers == 0) return;
    const double bytes = elements * real(size_of(dtype));
    bound.bytes += bytes + (peers - 1) * std::min(bytes, pieces * real(kOwnMessageBytes));
    bound.pieces += pieces * peers;
    bound.element_size = std::max(bound.element_size, real(size_of(dtype)));
  };
  if (from.pending.size() == 1) {
    stage(held, move.wire_dtype(), cells_held, customers);
    stage(needed, move.wire_dtype(), cells_needed, 1 + relays);
    return bound;
  }
  const double operands = real(from.pending.size());
  // A slice is at most one element, or one part in kCutGrain, above its exact size.
  const double owned = std::min(
      needed, needed / real(to.replicas.size()) * (1 + 1 / real(kCutGrain)) + cells_needed);
  stage(held, move.from.dtype, cells_held * ranks, 1);
  stage(owned * operands, move.from.dtype, cells_needed * operands, 1);
  if (ranks > 1) {
    stage(owned, move.to.dtype, cells_needed, customers);
    stage(needed, move.to.dtype, cells_needed * ranks, 1 + relays);
  }
  return bound;
}

double Rounds::least_cap(std::span<const StagingBound> tensors) {
  double least = 0;
  for (const StagingBound& bound : tensors) {
    least = std::max(least, slack(bound, /*roomy=*/false) +
                                std::min(bound.bytes, bound.pieces * bound.element_size));
  }
  return std::ceil(least);
}

Rounds::Rounds(std::span<const StagingBound> tensors, std::int64_t cap, bool may_overlap) {
  constexpr std::int64_t kSmallestLane = std::int64_t{1} << 20;
  divide(tensors, real(cap));
  constexpr std::int64_t kMostKept = 1024;
  slight_ = size_ > kMostKept && cap < 2 * kSmallestLane;
  cap_ = cap;
  const std::int64_t lane = cap / 2 / kStagingAlignment * kStagingAlignment;
  const auto fits_lane = [&](const StagingBound& t) { return slack(t, true) <= real(lane) / 4; };
  if (size_ > 1 && may_overlap && lane >= kSmallestLane &&
      std::all_of(tensors.begin(), tensors.end(), fits_lane)) {
    lanes_ = 2;
    divide(tensors, real(lane));
  }
}

void Rounds::divide(std::span<const StagingBound> tensors, double cap) {
  runs_.clear();
  size_ = 0;
  double used = 0;
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    const StagingBound& bound = tensors[t];
    const bool roomy = slack(bound, true) <= cap / 4;
    const double extra = slack(bound, roomy);
    const double need = bound.bytes + extra;
    if (!runs_.empty() && runs_.back().parts == 1 && used + need <= cap &&
        (runs_.back().roomy == roomy || need == 0)) {
      ++runs_.back().num_tensors;
      used += need;
      continue;
    }
    const auto parts =
        need <= cap ? 1 : static_cast<std::int64_t>(std::ceil(bound.bytes / (cap - extra)));
    runs_.push_back({size_, t, 1, parts, roomy});
    size_ += parts;
    used = need;
  }
}

std::vector<Share> Rounds::operator[](std::int64_t round) const {
  const Run& run = *(std::partition_point(runs_.begin(), runs_.end(),
                                          [&](const Run& r) { return r.first_round <= round; }) -
                     1);
  std::vector<Share> shares;
  for (std::size_t t = 0; t < run.num_tensors; ++t) {
    shares.push_back({run.first_tensor + t, round - run.first_round, run.parts, run.roomy});
  }
  return shares;
}

}  // namespace shardmesh
