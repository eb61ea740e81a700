#include "shardmesh/notation/torch.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <span>
#include <utility>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/notation/foreign.h"

namespace shardmesh {
namespace {

using Kind = TorchPlacement::Kind;
using Ranges = std::vector<Range>;

constexpr std::string_view kTorch = "PyTorch";
constexpr std::array<std::string_view, 5> kReductions = {"sum", "avg", "min", "max", "product"};
constexpr std::string_view kDisagreement =
    "fully_shard and distribute_tensor place different data under these placements";

/// One mesh axis's cut of a dimension. PyTorch applies them in mesh order: each deals what is left
/// into `factor` chunks, and keeps one part of every chunk.
struct Cut {
  int axis;
  std::int64_t factor;
};

Range chunk(Range whole, std::int64_t parts, std::int64_t k) {
  const std::int64_t step = ceil_div(whole.size(), parts);
  return {std::min(whole.start + k * step, whole.stop),
          std::min(whole.start + (k + 1) * step, whole.stop)};
}

/// What coordinate `k` of `parts` keeps of the indices `held`.
Ranges apply_cut(const Ranges& held, std::int64_t factor, std::int64_t parts, std::int64_t k) {
  std::int64_t total = 0;
  for (const Range& range : held) total += range.size();
  Ranges kept;
  auto source = held.begin();
  std::int64_t passed = 0;  // The local index at which `source` starts.
  for (std::int64_t j = 0; j < std::min(factor, total); ++j) {
    for (Range want = chunk(chunk({0, total}, factor, j), parts, k); !want.empty();) {
      while (passed + source->size() <= want.start) passed += (source++)->size();
      const std::int64_t start = source->start + want.start - passed;
      const std::int64_t count = std::min(want.size(), source->stop - start);
      if (kept.empty() || kept.back().stop != start) kept.push_back({start, start});
      kept.back().stop += count;
      want.start += count;
    }
  }
  return kept;
}

/// Whether `distribute_tensor` gives every device what `partition` does.
bool replays(const Mesh& mesh, std::span<const Cut> cuts, const Partition& partition,
             const Ranges& held, std::int64_t position) {
  if (cuts.empty()) return held == partition.ranges(partition.piece_of(position));
  AxisSet axis;
  axis.add(mesh, cuts[0].axis);
  for (std::int64_t k = 0; k < axis.size(); ++k) {
    if (!replays(mesh, cuts.subspan(1), partition, apply_cut(held, cuts[0].factor, axis.size(), k),
                 position + axis.offset_of(k))) {
      return false;
    }
  }
  return true;
}

bool replays(const Mesh& mesh, const std::vector<Cut>& cuts, const Split& split,
             std::int64_t size) {
  const Partition partition(mesh, split, size);
  if (split.has_default_options() && size % partition.num_pieces() == 0) return true;
  return replays(mesh, cuts, partition, size > 0 ? Ranges{{0, size}} : Ranges{}, 0);
}

/// The explicit split that some cuts make, one after the other. None if it has too many ranges.
std::optional<Split> replay(const Mesh& mesh, const std::vector<Cut>& cuts, std::int64_t size) {
  Split split{.ranges = {size > 0 ? Ranges{{0, size}} : Ranges{}}};
  for (const Cut& cut : cuts) {
    const MeshAxis& axis = mesh.axes()[cut.axis];
    split.axes.push_back(axis.name);
    std::int64_t count = cut.factor;
    for (const Ranges& held : std::exchange(split.ranges, {})) {
      for (std::int64_t k = 0; k < axis.size; ++k) {
        if (count > limits::kSegments) return std::nullopt;
        count += std::ssize(split.ranges.emplace_back(apply_cut(held, cut.factor, axis.size, k)));
      }
    }
  }
  return split;
}

/// `fully_shard` cuts each shard that the later axes have made, and notes only their number in its
/// factor. PyTorch 2.10 leaves strided axes out of that number. These are its cuts in the order
/// that it makes them, if it can have written the given ones.
std::optional<std::vector<Cut>> as_fully_shard(const Mesh& mesh, const std::vector<Cut>& cuts) {
  std::vector<Cut> order(cuts.begin() + 1, cuts.end());
  std::int64_t shards = 1;
  std::int64_t plain_shards = 1;
  for (const Cut& cut : order) {
    shards *= mesh.axes()[cut.axis].size;
    if (cut.factor == 1) plain_shards *= mesh.axes()[cut.axis].size;
  }
  if (order.empty() || (cuts[0].factor != shards && cuts[0].factor != plain_shards))
    return std::nullopt;
  order.push_back({cuts[0].axis, 1});
  return order;
}

/// The order in which the cuts are made, if not that of a plain order of axes.
std::vector<Cut> meaning(const Mesh& mesh, const std::vector<Cut>& cuts, StridedOrder order) {
  return order == StridedOrder::kFullyShard ? as_fully_shard(mesh, cuts).value_or(cuts) : cuts;
}

/// An axis's factor counts the segments, and the pieces of the later axes that cut before it.
std::vector<Cut> spell_cuts(const Mesh& mesh, const Split& split, std::int64_t segments) {
  std::vector<Cut> cuts;
  for (const std::string& name : split.axes) {
    Cut cut{mesh.axis_index(name), segments};
    for (const Cut& major : cuts) {
      if (major.axis > cut.axis) cut.factor *= mesh.axes()[major.axis].size;
    }
    cuts.push_back(cut);
  }
  std::sort(cuts.begin(), cuts.end(), [](Cut a, Cut b) { return a.axis < b.axis; });
  return cuts;
}

/// The inverse of `spell_cuts`: the axes from major to minor, if the factors spell an order.
std::optional<std::vector<std::string>> spelt_order(const Mesh& mesh,
                                                    const std::vector<Cut>& cuts) {
  std::vector<std::string> order;
  for (auto cut = cuts.rbegin(); cut != cuts.rend(); ++cut) {
    std::int64_t before = cuts.back().factor;
    auto place = order.begin();
    while (before < cut->factor && place != order.end()) before *= mesh.dim_size(*place++);
    if (before != cut->factor) return std::nullopt;
    order.insert(place, mesh.axes()[cut->axis].name);
  }
  return order;
}

bool is_strided(const std::vector<Cut>& cuts) {
  return std::any_of(cuts.begin(), cuts.end(), [](Cut cut) { return cut.factor > 1; });
}

/// Whether the two meanings of a strided order agree, or the caller has chosen one.
bool order_is_clear(const Mesh& mesh, const std::vector<Cut>& cuts, const Split& split,
                    std::int64_t dim, const NotationContext& context) {
  if (!is_strided(cuts) || context.order == StridedOrder::kFullyShard) return true;
  if (const auto size = foreign::known_size(split, dim, context)) {
    return replays(mesh, cuts, {.axes = split.axes}, *size);
  }
  context.note(
      fmt::format("_StridedShard has one meaning only on some sizes of dimension {}; give the "
                  "shape to check it",
                  dim));
  return true;
}

/// Sets each factor in turn, so that the cuts so far keep together what the partition does. Gives
/// none if no factor will do.
std::vector<Cut> find_factors(const Mesh& mesh, const std::vector<Cut>& order,
                              const Partition& partition, std::int64_t size) {
  constexpr std::int64_t kMostTried = 256;
  std::vector<Cut> cuts;
  AxisSet done;
  for (const Cut& next : order) {
    done.add(mesh, next.axis);
    Ranges first;  // What the positions at 0 on the axes so far hold.
    for (std::int64_t piece = 0; piece < partition.num_pieces(); ++piece) {
      if (done.index_of(partition.position_of(piece)) != 0) continue;
      std::ranges::copy(partition.ranges(piece), std::back_inserter(first));
    }
    std::ranges::sort(first, {}, &Range::start);
    first = apply_cut(first, 1, 1, 0);  // Merges neighbours.
    const auto keeps_first = [&] {
      Ranges held = {{0, size}};
      for (const Cut& cut : cuts) held = apply_cut(held, cut.factor, mesh.axes()[cut.axis].size, 0);
      return held == first;
    };
    for (cuts.push_back({next.axis, 1}); !keeps_first();) {
      if (++cuts.back().factor > kMostTried) return {};
    }
  }
  return cuts;
}

/// Cuts that place the indices as a split with several ranges in a piece does, if it finds some.
std::optional<std::vector<Cut>> find_strided_cuts(const Mesh& mesh, const Split& split,
                                                  std::int64_t size, StridedOrder order) {
  const auto fits = [&](const std::vector<Cut>& cuts) {
    const auto too_many = [](Cut cut) { return cut.factor > limits::kSegments; };
    return !cuts.empty() && std::ranges::none_of(cuts, too_many) &&
           replays(mesh, meaning(mesh, cuts, order), split, size);
  };
  const Partition partition(mesh, split, size);
  const std::int64_t segments = split.rule == SplitRule::kCyclic
                                    ? ceil_div(ceil_div(size, split.block), partition.num_pieces())
                                    : std::ssize(split.segments);
  if (segments > limits::kSegments) return std::nullopt;
  std::vector<Cut> cuts = spell_cuts(mesh, split, std::max<std::int64_t>(segments, 1));
  if (segments > 0 && fits(cuts)) return cuts;
  if (split.ranges.empty()) return std::nullopt;
  if (auto found = find_factors(mesh, cuts, partition, size); fits(found)) return found;
  // As `fully_shard` writes it: the first axis cuts last.
  std::rotate(cuts.begin(), cuts.begin() + 1, cuts.end());
  cuts = find_factors(mesh, cuts, partition, size);
  if (cuts.empty()) return std::nullopt;
  std::rotate(cuts.begin(), cuts.end() - 1, cuts.end());
  cuts[0].factor = partition.num_pieces() / mesh.axes()[cuts[0].axis].size;
  return fits(cuts) ? std::optional(cuts) : std::nullopt;
}

std::vector<Cut> cuts_of(const Layout& layout, std::int64_t dim, const NotationContext& context) {
  const Split& split = layout.split(dim);
  const Mesh& mesh = layout.mesh();
  if (split.wildcard != Wildcard::kNone) {
    foreign::refuse(kTorch, layout, "it has no wildcards; name an axis or leave it unsharded");
  }
  const std::optional<std::int64_t> size = foreign::known_size(split, dim, context);
  if (size && (split.scatters() || !split.ranges.empty())) {
    if (auto cuts = find_strided_cuts(mesh, split, *size, context.order)) return *std::move(cuts);
  }
  foreign::check_plain(kTorch, layout, dim, SplitRule::kNested, context);
  std::vector<Cut> cuts = spell_cuts(mesh, split, 1);
  if (!order_is_clear(mesh, cuts, split, dim, context)) {
    foreign::refuse(kTorch, layout,
                    fmt::format("dimension {} needs _StridedShard, and at its size {}; state the "
                                "order 'fully_shard', or put the axes in mesh order",
                                dim, kDisagreement));
  }
  return cuts;
}

Split split_of(const Mesh& mesh, const std::vector<Cut>& cuts, std::int64_t dim,
               const std::string& subject, const NotationContext& context) {
  if (cuts.empty()) return {};
  const auto refuse = [&](std::string_view reason) {
    fail("{}: cannot read dimension {} of {}: {}", kTorch, dim, subject, reason);
  };
  const std::optional<std::int64_t> known = foreign::known_size({}, dim, context);
  const std::int64_t size = known.value_or(0);
  const auto order = spelt_order(mesh, cuts);
  const std::int64_t segments = cuts.back().factor;
  Split split{.axes = order.value_or(std::vector<std::string>{})};
  const std::string advice = fmt::format(
      "{}; state the order 'fully_shard' if FSDP2 made the tensor, and else "
      "'distribute_tensor'",
      kDisagreement);
  if (order && segments == 1) {
    if (order_is_clear(mesh, cuts, split, dim, context)) return split;
    if (context.order == StridedOrder::kUnstated) refuse("at its size " + advice);
  }
  if (!known) refuse("its segments depend on its size; give the shape");

  const std::vector<Cut> made = meaning(mesh, cuts, context.order);
  const auto too_many = [](Cut cut) { return cut.factor > limits::kSegments; };
  const std::string fewer = "it has too many ranges; redistribute it to Shard first";
  if (std::ranges::any_of(cuts, too_many)) refuse(fewer);
  for (std::int64_t s = 0; order && segments > 1 && s < segments; ++s) {
    split.segments.push_back(chunk({0, size}, segments, s).size());
  }
  if (split.segments.empty() || !replays(mesh, made, split, size)) {
    const std::optional<Split> listed = replay(mesh, made, size);
    if (!listed) refuse(fewer);
    split = listed.value_or(Split{});
  }
  const auto other = as_fully_shard(mesh, cuts);
  if (context.order == StridedOrder::kUnstated && other && !replays(mesh, *other, split, size)) {
    if (split.segments.empty()) refuse(advice);
    context.note(
        fmt::format("dimension {} is read as distribute_tensor means it, but {}", dim, advice));
  }
  return split;
}

/// The least rank that has every dimension which the placements name.
std::int64_t least_rank(const std::vector<TorchPlacement>& placements,
                        const NotationContext& context) {
  std::int64_t least = 0;
  for (const TorchPlacement& p : placements) {
    if (p.kind != Kind::kShard) continue;
    if (p.dim < -limits::kTensorRank || p.dim >= limits::kTensorRank || p.split_factor < 1) {
      fail("{}: {} has a dimension or split factor out of range", kTorch,
           to_string(std::vector{p}));
    }
    if (p.dim < 0 && !context.shape && !context.rank) {
      fail("{}: dimension {} counts from the end; give the shape", kTorch, p.dim);
    }
    least = std::max(least, p.dim < 0 ? -p.dim : p.dim + 1);
  }
  return least;
}

}  // namespace

StridedOrder parse_strided_order(std::string_view text) {
  constexpr std::array<std::string_view, 2> kOrders = {"fully_shard", "distribute_tensor"};
  return static_cast<StridedOrder>(1 + choose("order", text, kOrders));
}

std::string_view torch_name(Reduction reduction) {
  return kReductions.at(static_cast<std::size_t>(reduction));
}

Reduction parse_torch_reduction(std::string_view text) {
  return static_cast<Reduction>(choose("reduction", text, kReductions));
}

std::vector<TorchPlacement> to_torch(const Layout& layout, const NotationContext& context) {
  foreign::check_tiled(kTorch, layout, context);
  std::vector<TorchPlacement> placements(layout.mesh().axes().size());
  for (std::int64_t d = 0; d < layout.rank(); ++d) {
    for (const Cut& cut : cuts_of(layout, d, context)) {
      placements[cut.axis] = {.kind = Kind::kShard, .dim = d, .split_factor = cut.factor};
    }
  }
  for (const std::string& axis : layout.partial().axes) {
    placements[layout.mesh().axis_index(axis)] = {.kind = Kind::kPartial,
                                                  .reduction = layout.partial().reduction};
  }
  return placements;
}

Layout from_torch(const std::vector<TorchPlacement>& placements, const NotationContext& context) {
  const Mesh& mesh = foreign::need_mesh(kTorch, context);
  const std::string subject = fmt::format("{} on mesh {}", to_string(placements), mesh.summary());
  if (placements.size() != mesh.axes().size()) {
    fail("{}: {} has {} placements for {} axes; give one for each axis", kTorch, subject,
         placements.size(), mesh.axes().size());
  }
  const std::int64_t rank = foreign::rank_of(kTorch, least_rank(placements, context), context);
  if (context.shape) check_shape(kTorch, *context.shape, DType::kUInt8);

  std::vector<std::vector<Cut>> cuts(rank);
  Partial partial;
  for (int axis = 0; axis < std::ssize(placements); ++axis) {
    const TorchPlacement& p = placements[axis];
    if (p.kind == Kind::kShard) cuts[(p.dim + rank) % rank].push_back({axis, p.split_factor});
    if (p.kind != Kind::kPartial) continue;
    if (!partial.axes.empty() && partial.reduction != p.reduction) {
      fail("{}: {} has two kinds of pending reduction, and a layout has one; resolve the other",
           kTorch, subject);
    }
    partial.axes.push_back(mesh.axes()[axis].name);
    partial.reduction = p.reduction;
  }
  std::vector<Split> splits;
  for (std::int64_t d = 0; d < rank; ++d) {
    splits.push_back(split_of(mesh, cuts[d], d, subject, context));
  }
  return {std::move(splits), mesh, std::move(partial)};
}

}  // namespace shardmesh
