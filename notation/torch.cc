#include "shardmesh/notation/torch.h"

#include <algorithm>
#include <array>
#include <span>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/notation/foreign.h"

namespace shardmesh {
namespace {

using Kind = TorchPlacement::Kind;
using Ranges = std::vector<Range>;

constexpr std::string_view kSystem = "PyTorch";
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

std::vector<Cut> cuts_of(const Layout& layout, std::int64_t dim, const NotationContext& context) {
  const Split& split = layout.split(dim);
  const Mesh& mesh = layout.mesh();
  if (split.wildcard != Wildcard::kNone) {
    foreign::refuse(kSystem, layout, "it has no wildcards; name an axis or leave it unsharded");
  }
  if (split.segments.size() > 1) {
    std::vector<Cut> cuts = spell_cuts(mesh, split, std::ssize(split.segments));
    if (replays(mesh, cuts, split, foreign::known_size(split, dim, context).value_or(0))) {
      return cuts;
    }
  }
  foreign::check_plain(kSystem, layout, dim, SplitRule::kNested, context);
  std::vector<Cut> cuts = spell_cuts(mesh, split, 1);
  if (!order_is_clear(mesh, cuts, split, dim, context)) {
    foreign::refuse(kSystem, layout,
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
    fail("{}: cannot read dimension {} of {}: {}", kSystem, dim, subject, reason);
  };
  const auto order = spelt_order(mesh, cuts);
  const std::int64_t segments = cuts.back().factor;
  if (!order || segments > limits::kSegments) {
    refuse("its split factors spell no order of axes and segments; redistribute it to Shard first");
  }
  Split split{.axes = order.value_or(std::vector<std::string>{})};
  if (segments == 1) {
    if (!order_is_clear(mesh, cuts, split, dim, context)) {
      refuse(fmt::format("at its size {}; if FSDP2 made the tensor, state the order 'fully_shard'",
                         kDisagreement));
    }
    return split;
  }
  const std::optional<std::int64_t> size = foreign::known_size(split, dim, context);
  if (!size) refuse("its segments depend on its size; give the shape");
  for (std::int64_t s = 0; s < segments; ++s) {
    split.segments.push_back(chunk({0, size.value_or(0)}, segments, s).size());
  }
  if (!replays(mesh, cuts, split, size.value_or(0))) {
    refuse("at its size the pieces interleave in a way that no layout does; redistribute it first");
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
      fail("{}: {} has a dimension or split factor out of range", kSystem,
           to_string(std::vector{p}));
    }
    if (p.dim < 0 && !context.shape && !context.rank) {
      fail("{}: dimension {} counts from the end; give the shape", kSystem, p.dim);
    }
    least = std::max(least, p.dim < 0 ? -p.dim : p.dim + 1);
  }
  return least;
}

}  // namespace

std::string_view torch_name(Reduction reduction) {
  return kReductions.at(static_cast<std::size_t>(reduction));
}

Reduction parse_torch_reduction(std::string_view text) {
  return static_cast<Reduction>(choose("reduction", text, kReductions));
}

std::vector<TorchPlacement> to_torch(const Layout& layout, const NotationContext& context) {
  foreign::check_tiled(kSystem, layout, context);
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
  const Mesh& mesh = foreign::need_mesh(kSystem, context);
  const std::string subject = fmt::format("{} on mesh {}", to_string(placements), mesh.summary());
  if (placements.size() != mesh.axes().size()) {
    fail("{}: {} has {} placements for {} axes; give one for each axis", kSystem, subject,
         placements.size(), mesh.axes().size());
  }
  const std::int64_t rank = foreign::rank_of(kSystem, least_rank(placements, context), context);
  if (context.shape) check_shape(kSystem, *context.shape, DType::kUInt8);

  std::vector<std::vector<Cut>> cuts(rank);
  Partial partial;
  for (int axis = 0; axis < std::ssize(placements); ++axis) {
    const TorchPlacement& p = placements[axis];
    if (p.kind == Kind::kShard) cuts[(p.dim + rank) % rank].push_back({axis, p.split_factor});
    if (p.kind != Kind::kPartial) continue;
    if (!partial.axes.empty() && partial.reduction != p.reduction) {
      fail("{}: {} has two kinds of pending reduction, and a layout has one; resolve the other",
           kSystem, subject);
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
