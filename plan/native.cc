#include "shardmesh/plan/native.h"

#include <algorithm>
#include <array>

#include "shardmesh/plan/tiling.h"

namespace shardmesh {
namespace {

/// If each shard of `coarse` is equal shards of `fine` laid end to end in memory, the axes that
/// cut it further.
std::optional<std::vector<std::string>> refining_axes(const Dims& shape, const Layout& coarse,
                                                      const Layout& fine) {
  const auto& a = coarse.splits();
  const auto& b = fine.splits();
  const auto d = std::mismatch(a.begin(), a.end(), b.begin()).first - a.begin();
  if (d == std::ssize(a) || !std::equal(a.begin() + d + 1, a.end(), b.begin() + d + 1) ||
      std::any_of(shape.begin(), shape.begin() + d, [](std::int64_t n) { return n != 1; })) {
    return std::nullopt;
  }
  const auto even = [&](const Layout& layout) {
    const Split& split = layout.split(d);
    return !split.fixed_size() && !split.scatters() && shape[d] % split.block == 0 &&
           shape[d] / split.block % layout.num_shards(d) == 0;
  };
  const auto& outer = a[d].axes;
  const auto& inner = b[d].axes;
  if (!even(coarse) || !even(fine) || inner.size() <= outer.size() ||
      !std::equal(outer.begin(), outer.end(), inner.begin())) {
    return std::nullopt;
  }
  return std::vector(inner.begin() + std::ssize(outer), inner.end());
}

bool may_reduce_natively(const Move& move, std::int64_t replicas_per_group, bool fast) {
  const DType t = move.from.dtype;
  const Reduction reduction = move.from.layout.partial().reduction;
  const bool gpu = move.from.placement[0].rank.kind == DeviceKind::kGpu;
  if (t == DType::kInt32 || t == DType::kInt64 || t == DType::kUInt32 || t == DType::kUInt64) {
    return true;  // Exact in any order.
  }
  // The libraries' minimum and maximum drop NaNs, and MPI has no average or 16-bit floats.
  const bool supported = reduction == Reduction::kSum || reduction == Reduction::kProd ||
                         (reduction == Reduction::kAvg && gpu && fast);
  if (t == DType::kFloat16 || t == DType::kBFloat16) return supported && gpu && fast;
  if (t != DType::kFloat32 && t != DType::kFloat64) return false;
  const double replicas = Tiling::of_destination(move).holders_bound();
  return supported && (fast || replicas == static_cast<double>(replicas_per_group));
}

/// A broadcast takes one index of a dimension that has one on each piece, and replicates it over
/// that dimension's axes.
std::optional<NativeCollective> find_broadcast(const Move& move, const Mapping& mapping) {
  const Layout& from = move.from.layout;
  const Dims& shape = move.shape;
  if (mapping.fill || mapping.regions.size() != 1 || mapping.shape.size() != shape.size())
    return std::nullopt;
  const auto d = std::ranges::mismatch(shape, mapping.shape).in1 - shape.begin();
  if (d == std::ssize(shape) || !from.split(d).has_default_options() ||
      from.num_shards(d) != shape[d]) {
    return std::nullopt;
  }
  Dims taken = shape;
  taken[d] = 1;
  std::vector<Split> splits = from.splits();
  splits[d] = {};
  const std::int64_t inner = dense_strides(shape)[d];
  const std::int64_t root = mapping.regions[0].from / inner;
  Region slice{
      root * inner, 0, {{num_elements(taken) / inner, shape[d] * inner, inner}, {inner, 1, 1}}};
  slice.simplify();
  if (mapping.shape != taken || mapping.regions[0] != slice || move.to.layout.splits() != splits ||
      move.to.layout.partial() != from.partial()) {
    return std::nullopt;
  }
  return NativeCollective{CollectiveKind::kBroadcast, AxisSet(from.mesh(), from.split(d).axes),
                          root};
}

std::optional<NativeCollective> match(const Move& move, bool fast) {
  const Layout& from = move.from.layout;
  const Layout& to = move.to.layout;
  const Mesh& mesh = to.mesh();
  const bool same_splits = from.splits() == to.splits();
  if (!(move.from.placement == move.to.placement)) return std::nullopt;
  if (move.mapping) return find_broadcast(move, *move.mapping);
  if (from.partial() == to.partial()) {
    const auto axes = refining_axes(move.shape, to, from);
    if (!axes) return std::nullopt;
    return NativeCollective{CollectiveKind::kAllGather, AxisSet(mesh, *axes)};
  }
  if (!to.partial().axes.empty()) return std::nullopt;
  const auto& pending = from.partial().axes;
  if (same_splits) {
    const AxisSet axes(mesh, pending);
    if (!may_reduce_natively(move, axes.size(), fast)) return std::nullopt;
    return NativeCollective{CollectiveKind::kAllReduce, axes};
  }
  const auto axes = refining_axes(move.shape, from, to);
  if (!axes || !std::is_permutation(axes->begin(), axes->end(), pending.begin(), pending.end()) ||
      !may_reduce_natively(move, 1, fast)) {
    return std::nullopt;
  }
  return NativeCollective{CollectiveKind::kReduceScatter, AxisSet(mesh, *axes)};
}

}  // namespace

std::string_view name(CollectiveKind kind) {
  constexpr std::array kNames = {"all-gather", "reduce-scatter", "all-reduce", "broadcast"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::optional<NativeCollective> find_native_collective(const Move& move, bool fast_reductions) {
  const Placement& to = move.to.placement;
  const auto same_process = [](const Rank& a, const Rank& b) { return a.process == b.process; };
  if (move.from.dtype != move.to.dtype || move.to.layout.is_single_device() ||
      move.from.layout.mesh().axes() != move.to.layout.mesh().axes() ||
      move.from.layout.is_single_device() || std::ssize(to.ranks()) != to.size() ||
      std::adjacent_find(to.ranks().begin(), to.ranks().end(), same_process) != to.ranks().end()) {
    return std::nullopt;
  }
  std::optional<NativeCollective> found = match(move, fast_reductions);
  if (found && found->axes.size() == 1) return std::nullopt;
  return found;
}

}  // namespace shardmesh
