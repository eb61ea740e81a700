#include "shardmesh/notation/foreign.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/mesh/device_name.h"

namespace shardmesh::foreign {
namespace {

bool same_pieces(const Mesh& mesh, const Split& a, const Split& b, std::int64_t size) {
  const Partition first(mesh, a, size);
  const Partition second(mesh, b, size);
  if (a.rule == SplitRule::kCyclic && !first.is_simple() && first.num_pieces() > 1) return false;
  for (std::int64_t piece = 0; piece < first.num_pieces(); ++piece) {
    if (first.ranges(piece) != second.ranges(piece)) return false;
  }
  return true;
}

}  // namespace

const Mesh& need_mesh(std::string_view system, const NotationContext& context) {
  if (!context.mesh) fail("{}: this text names no mesh; give one, such as 'x=2,y=4'", system);
  return *context.mesh;
}

std::int64_t rank_of(std::string_view system, std::int64_t least, const NotationContext& context) {
  const std::int64_t rank =
      context.shape ? std::ssize(*context.shape) : context.rank.value_or(least);
  if (rank < 0 || rank > limits::kTensorRank) {
    fail("{}: rank {} is outside the limits; use 0 to {}", system, rank, limits::kTensorRank);
  }
  if (rank < least) {
    fail("{}: the text needs a rank of at least {}, but the tensor has rank {}; check the shape",
         system, least, rank);
  }
  if (!context.shape && !context.rank) {
    context.note(fmt::format("the text does not fix the tensor's rank; {} is assumed", rank));
  }
  return rank;
}

Mesh numbered_mesh(std::vector<MeshAxis> axes, const Dims& numbers, std::string_view type) {
  std::vector<std::string> devices;
  for (const std::int64_t number : numbers) {
    if (number > INT32_MAX) fail("Mesh: device number {} is past the limit of 2^31", number);
    devices.push_back(
        DeviceName{.type = type, .index = static_cast<std::int32_t>(number)}.to_string());
  }
  Dims sorted = numbers;
  std::sort(sorted.begin(), sorted.end());
  if (const auto twice = std::adjacent_find(sorted.begin(), sorted.end()); twice != sorted.end()) {
    fail("Mesh: device {} is listed twice; list each once", *twice);
  }
  return Mesh::local(std::move(axes), devices);
}

std::optional<std::int64_t> known_size(const Split& split, std::int64_t dim,
                                       const NotationContext& context) {
  return context.shape ? context.shape->at(dim) : split.fixed_size();
}

void refuse(std::string_view system, const Layout& layout, std::string_view reason) {
  fail("{}: cannot express {}: {}", system, layout.summary(), reason);
}

void check_tiled(std::string_view system, const Layout& layout, const NotationContext& context) {
  if (layout.mesh().is_empty()) refuse(system, layout, "it has no devices");
  if (layout.is_single_device()) {
    refuse(system, layout, "it has no mesh axes; use a mesh with one axis of size 1");
  }
  if (context.shape) layout.check_shape(system, *context.shape);
}

void check_plain(std::string_view system, const Layout& layout, std::int64_t dim, SplitRule rule,
                 const NotationContext& context) {
  const Split& split = layout.split(dim);
  const Split plain{.axes = split.axes, .rule = split.axes.size() > 1 ? rule : SplitRule::kNested};
  if (split.axes.empty() || split == plain) return;
  if (const auto size = known_size(split, dim, context)) {
    if (same_pieces(layout.mesh(), split, plain, *size)) return;
    refuse(system, layout,
           fmt::format("{}, which places dimension {} of size {} otherwise; relayout to {} first",
                       split.segments.size() > 1 ? "it has no such fused segments, only one cut"
                                                 : "it only cuts into ceil-sized chunks",
                       dim, *size, plain.to_string()));
  }
  if (split.scatters()) {
    refuse(system, layout,
           fmt::format("it has no rule like '{}'; relayout dimension {} to {} first",
                       name(split.rule), dim, plain.to_string()));
  }
  if (split.block != 1 || split.repeat) {
    refuse(system, layout,
           fmt::format("it has no blocks or repeats, so dimension {} agrees only on some sizes; "
                       "give the shape",
                       dim));
  }
  context.note(fmt::format("this holds where {} divides dimension {}; give the shape to check it",
                           layout.num_shards(dim), dim));
}

void check_xla(std::string_view system, const Layout& layout, const NotationContext& context) {
  check_tiled(system, layout, context);
  if (layout.partial().reduction != Reduction::kSum) {
    refuse(system, layout,
           fmt::format("only a sum can be pending there; resolve the '{}' first",
                       name(layout.partial().reduction)));
  }
  for (std::int64_t d = 0; d < layout.rank(); ++d) {
    if (layout.split(d).wildcard == Wildcard::kMatch) {
      refuse(system, layout, "it has nothing like 'match'; name an axis or leave it unsharded");
    }
    check_plain(system, layout, d, SplitRule::kFlat, context);
  }
}

Layout xla_layout(std::string_view system, std::vector<Split> splits, const Mesh& mesh,
                  Partial partial, const NotationContext& context) {
  const Layout nested(splits, mesh, partial);
  if (context.shape) nested.check_shape(system, *context.shape);
  for (std::size_t d = 0; d < splits.size(); ++d) {
    if (splits[d].axes.size() < 2) continue;
    const Split flat{.axes = splits[d].axes, .rule = SplitRule::kFlat};
    if (!context.shape || !same_pieces(mesh, splits[d], flat, (*context.shape)[d]))
      splits[d] = flat;
  }
  return {std::move(splits), mesh, std::move(partial)};
}

}  // namespace shardmesh::foreign
