#include "shardmesh/quantize/plots.h"

#include <algorithm>
#include <array>
#include <map>

#include "shardmesh/core/fail.h"
#include "shardmesh/layout/axis_roles.h"
#include "shardmesh/plan/mosaic.h"

namespace shardmesh::quantize {
namespace {

/// A digit has twice the room that it needs, so no step can carry into the next dimension.
std::int64_t radix_of(std::int64_t size) { return size == 1 ? 1 : 2 * size; }

std::optional<Dims> spaced_strides(const Dims& shape) {
  Dims strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    strides[d] = stride;
    if (__builtin_mul_overflow(stride, radix_of(shape[d]), &stride)) return std::nullopt;
  }
  return strides;
}

/// Takes the axis that steps by `to` out of `axes`.
Region::Axis take_axis(std::vector<Region::Axis>& axes, std::int64_t to) {
  const auto found = std::ranges::find(axes, to, &Region::Axis::to);
  if (found == axes.end()) return {1, 0, to};
  const Region::Axis axis = *found;
  axes.erase(found);
  return axis;
}

}  // namespace

std::int64_t strided_offset(std::int64_t spaced, const Dims& shape, const Dims& strides) {
  std::int64_t offset = 0;
  for (std::size_t d = shape.size(); d-- > 0; spaced /= radix_of(shape[d]))
    offset += spaced % radix_of(shape[d]) * strides[d];
  return offset;
}

std::int64_t count_elements(const Regions& regions) {
  std::int64_t count = 0;
  for (const Region& region : regions) count += region.num_elements();
  return count;
}

Region region_of(const Rect& rect, const Stack& stack, std::int64_t first) {
  const std::int64_t width = rect.columns.size();
  return {rect.rows.start * stack.columns + rect.columns.start,
          first,
          {{rect.rows.size(), stack.columns, width}, {width, 1, 1}}};
}

Region spacing_of(const Stack& stack) {
  const std::int64_t area = stack.rows * stack.columns;
  return {0,
          0,
          {{stack.matrices, area, 4 * area},
           {stack.rows, stack.columns, 2 * stack.columns},
           {stack.columns, 1, 1}}};
}

bool append_rects(const Region& region, const Stack& stack, std::int64_t most,
                  std::vector<MappedRect>& out) {
  const std::int64_t pitch = 2 * stack.columns;
  Regions parts;
  compose(region, spacing_of(stack), parts);
  for (Region& part : parts) {
    const Region::Axis across = take_axis(part.axes, 1);
    const Region::Axis down = take_axis(part.axes, pitch);
    const std::int64_t count = part.num_elements();
    if (count > most - std::ssize(out)) return false;
    for (std::int64_t i = 0; i < count; ++i) {
      std::int64_t from = part.from;
      std::int64_t to = part.to;
      std::int64_t rest = i;
      for (const Region::Axis& axis : part.axes) {
        from += rest % axis.size * axis.from;
        to += rest % axis.size * axis.to;
        rest /= axis.size;
      }
      const std::int64_t top =
          to / pitch / (2 * stack.rows) * stack.rows + to / pitch % (2 * stack.rows);
      out.push_back({{{top, top + down.size}, {to % pitch, to % pitch + across.size}},
                     {0, from, down.from, across.from}});
    }
  }
  return true;
}

std::optional<Plots> Plots::find(const Operand& tensor, const Regions& regions,
                                 const Stack& stack) {
  constexpr std::int64_t kFew = 1024;
  constexpr std::int64_t kWorthwhileArea = 2048;
  const std::int64_t most =
      kFew + tensor.placement.size() + count_elements(regions) / kWorthwhileArea;
  Plots plots;
  if (!plots.list(tensor, regions, stack, most)) return std::nullopt;
  return plots;
}

Plots::Plots(const Operand& tensor, const Stack& stack) {
  if (!list(tensor, {Region::run(0, 0, num_elements(tensor.shape))}, stack, INT64_MAX)) {
    fail("shape {} has too many dimensions for a quantised tensor; reshape it to fewer",
         to_string(tensor.shape));
  }
}

bool Plots::list(const Operand& tensor, const Regions& regions, const Stack& stack,
                 std::int64_t most) {
  const std::optional<Dims> strides = spaced_strides(tensor.shape);
  if (!strides) return false;
  const AxisSet replicas = replica_axes(tensor.layout);
  const RegionFinder finder(regions);
  std::map<std::array<std::int64_t, 4>, std::vector<Site>> found;
  for (std::int64_t position = 0; position < tensor.placement.size(); ++position) {
    if (replicas.index_of(position) != 0) continue;
    Regions held;
    for (const Region& own : component_regions(tensor.layout, tensor.shape, position, *strides)) {
      const Region back = own.reversed();
      for (const std::size_t r : finder.near(back)) compose(back, regions[r], held);
    }
    std::vector<MappedRect> rects;
    for (const Region& region : held) {
      if (!append_rects(region, stack, most, rects)) return false;
    }
    most -= std::ssize(rects);
    for (const auto& [rect, site] : rects) {
      std::vector<Site>& sites =
          found[{rect.rows.start, rect.rows.stop, rect.columns.start, rect.columns.stop}];
      for (std::int64_t replica = 0; replica < replicas.size(); ++replica)
        sites.emplace_back(site).position = position + replicas.offset_of(replica);
    }
  }
  for (auto& [edges, sites] : found) {
    plots_.push_back({{{edges[0], edges[1]}, {edges[2], edges[3]}}, std::move(sites)});
    furthest_.push_back(std::max(edges[1], furthest_.empty() ? 0 : furthest_.back()));
  }
  return true;
}

std::vector<const Plot*> Plots::meeting(const Rect& rect) const {
  std::vector<const Plot*> met;
  auto plot =
      plots_.begin() + (std::ranges::upper_bound(furthest_, rect.rows.start) - furthest_.begin());
  for (; plot != plots_.end() && plot->rect.rows.start < rect.rows.stop; ++plot) {
    if (!(plot->rect & rect).empty()) met.push_back(&*plot);
  }
  return met;
}

}  // namespace shardmesh::quantize
