#include "shardmesh/plan/plan.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/plan/tiling.h"

namespace shardmesh {
namespace {

std::vector<Rank> all_ranks(const std::vector<Move>& moves) {
  std::vector<Rank> ranks;
  std::unordered_set<std::uint64_t> seen;
  for (const Move& move : moves) {
    for (const Placement* placement : {&move.from.placement, &move.to.placement}) {
      if (!seen.insert(placement->hash()).second) continue;
      ranks.insert(ranks.end(), placement->ranks().begin(), placement->ranks().end());
    }
  }
  if (!std::is_sorted(ranks.begin(), ranks.end())) std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

/// The parts that keep a native collective under the cap, or 0 if none do. A rank with strided
/// components stages both, and the others cannot know that, so all cut alike.
std::int64_t native_parts(const Move& move, CollectiveKind kind, const PlanOptions& options) {
  const double elements =
      Tiling::of_source(move).shard_bound() + Tiling::of_destination(move).shard_bound();
  const double bytes = elements * static_cast<double>(size_of(move.to.dtype)) + kStagingAlignment;
  const bool mpi = move.to.placement[0].rank.kind == DeviceKind::kCpu;  // It counts in 32 bits.
  const auto cap = static_cast<double>(
      std::min(options.max_scratch.value_or(kDefaultMaxScratch), mpi ? INT32_MAX : INT64_MAX));
  if (bytes <= cap) return 1;
  // A part of an all-gather or a reduce-scatter is not contiguous, even in a dense component.
  const bool by_element = kind == CollectiveKind::kAllReduce || kind == CollectiveKind::kBroadcast;
  if (!by_element || options.max_scratch) return 0;
  constexpr double kRoomForCuts = 4096;
  return static_cast<std::int64_t>(std::ceil(bytes / (cap - kRoomForCuts)));
}

}  // namespace

void name_tensors(PlanOptions& options, std::vector<std::string> names) {
  if (names.empty()) return;
  Hasher hasher;
  for (const std::string& name : names) hasher.add_text(name);
  options.label = hasher.value();
  options.names = std::make_shared<const std::vector<std::string>>(std::move(names));
}

void check_scratch(std::string_view operation, std::int64_t cap, std::int64_t least) {
  if (cap >= least) return;
  throw TooLittleScratch(fmt::format("{}: max_scratch is {} bytes, too few to stage an element for "
                                     "each peer; give at least {}",
                                     operation, cap, least),
                         least);
}

Plan::Plan(const std::vector<Move>& moves, const PlanOptions& options, std::string_view operation)
    : options_(options) {
  const std::int64_t cap = options.max_scratch.value_or(kDefaultMaxScratch);
  if (cap < 0) fail("{}: max_scratch is {}; give a number of bytes, 0 or more", operation, cap);
  std::vector<StagingBound> bounds = share_moves(moves, operation);
  ranks_ = all_ranks(moves_);

  if (moves.size() == 1 && options.native_collectives && bounds[0].bytes > 0) {
    native_ = find_native_collective(moves[0], options.fast_reductions);
    if (native_) native_->parts = native_parts(moves[0], native_->kind, options);
    if (native_ && native_->parts == 0) native_.reset();
    if (native_) bounds[0] = {};
  }
  const auto gpus = std::count_if(ranks_.begin(), ranks_.end(),
                                  [](const Rank& r) { return r.kind == DeviceKind::kGpu; });
  const bool all_gpus = gpus == std::ssize(ranks_);
  // Between one process's CPU and another's GPU, a message is staged in both kinds of memory.
  const std::int64_t copies =
      gpus > 0 && !all_gpus && ranks_.front().process != ranks_.back().process ? 2 : 1;
  constexpr double kNoMemory = 0x1p61;
  least_scratch_ =
      static_cast<std::int64_t>(std::min(Rounds::least_cap(bounds), kNoMemory)) * copies;
  check_scratch(operation, cap, least_scratch_);
  rounds_ = Rounds(bounds, cap / copies, all_gpus);
  fingerprint_ = Hasher()
                     .add(fingerprint_)
                     .add(options.max_scratch.value_or(-1))
                     .add(options.native_collectives)
                     .add(options.fast_reductions)
                     .add(options.label)
                     .value();
}

std::vector<StagingBound> Plan::share_moves(const std::vector<Move>& moves,
                                            std::string_view operation) {
  std::unordered_multimap<std::uint64_t, std::size_t> by_hash;
  std::vector<StagingBound> distinct;
  std::vector<StagingBound> bounds;
  Hasher batch;
  for (const Move& move : moves) {
    const std::uint64_t hash = move.hash();
    batch.add(hash);
    const auto candidates = by_hash.equal_range(hash);
    auto found = std::find_if(candidates.first, candidates.second,
                              [&](const auto& entry) { return moves_[entry.second] == move; });
    if (found == candidates.second) {
      for_tensor(bounds.size(), moves.size(), [&] { move.check(operation); });
      found = by_hash.emplace(hash, moves_.size());
      moves_.push_back(move);
      // Each rank's schedule compares them, which takes constant time once they share their data.
      if (move.from.placement == move.to.placement)
        moves_.back().to.placement = move.from.placement;
      distinct.push_back(staging_bound(move));
    }
    move_index_.push_back(found->second);
    bounds.push_back(distinct[found->second]);
  }
  fingerprint_ = batch.value();
  return bounds;
}

Plan plan(const Dims& shape, DType dtype, const Layout& from, const Layout& to,
          const PlanOptions& options, const std::vector<std::int32_t>& hosts,
          const Topology& topology) {
  from.check_shape("plan", shape);
  const Placement source = Placement::bind(from.mesh(), topology);
  std::pair placements(source,
                       to.mesh() == from.mesh() ? source : Placement::bind(to.mesh(), topology));
  if (!hosts.empty()) placements = spread_over_hosts(placements.first, placements.second, hosts);
  return Plan({{shape,
                {dtype, from, placements.first},
                {dtype, to.resolve_matches(from), placements.second}}},
              options);
}

}  // namespace shardmesh
