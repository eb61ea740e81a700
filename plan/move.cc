#include "shardmesh/plan/move.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"

namespace shardmesh {

void Move::check(std::string_view operation) const {
  check_castable(operation, from.dtype, to.dtype);
  for (const Side* side : {&from, &to}) {
    const Dims& own = side == &from ? shape : to_shape();
    check_shape(operation, own, side->dtype);
    side->layout.check_shape(operation, own);
    const Partial& partial = side->layout.partial();
    if (!partial.axes.empty()) check_reducible(operation, side->dtype, partial.reduction);
    if (side->placement.size() != side->layout.mesh().num_positions()) {
      fail("{}: the placement has {} positions, but mesh {} has {}; bind that mesh", operation,
           side->placement.size(), side->layout.mesh().summary(),
           side->layout.mesh().num_positions());
    }
  }
  if (!mapping) return;
  for (const Region& region : mapping->regions) {
    const auto fits = [](Range reach, const Dims& dims) {
      return reach.start >= 0 && reach.stop <= num_elements(dims);
    };
    const auto is_empty = [](const Region::Axis& axis) { return axis.size < 1; };
    if (std::ranges::any_of(region.axes, is_empty) || !fits(region.from_reach(), shape) ||
        !fits(region.to_reach(), to_shape())) {
      fail("{}: the region from element {} to element {} is empty, or leaves shape {} or {}",
           operation, region.from, region.to, to_string(shape), to_string(to_shape()));
    }
  }
}

std::uint64_t Move::hash() const {
  Hasher hasher;
  hasher.add_all(shape);
  for (const Side* side : {&from, &to}) {
    hasher.add(side->dtype).add(side->layout.portable_hash()).add(side->placement.hash());
  }
  if (mapping) {
    hasher.add_all(mapping->shape).add(fills()).add_all(mapping->fill.value_or(Fill{}));
    for (const Region& region : mapping->regions) hasher.add(hash_of(region));
  }
  return hasher.value();
}

std::string Move::summary() const {
  const std::string cast = from.dtype == to.dtype ? "" : fmt::format(" as {}", name(to.dtype));
  if (!mapping) {
    return fmt::format("{} {} from {} to {}{}", name(from.dtype), to_string(shape),
                       from.layout.summary(), to.layout.summary(), cast);
  }
  std::int64_t count = 0;
  for (const Region& region : mapping->regions) count += region.num_elements();
  const Region first = mapping->regions.empty() ? Region{} : mapping->regions[0];
  return fmt::format("{} elements of {} from {} to element {} of {} in {}{}", count,
                     name(from.dtype),
                     fills() ? "a constant"
                             : fmt::format("element {} of {} in {}", first.from, to_string(shape),
                                           from.layout.summary()),
                     first.to, to_string(to_shape()), to.layout.summary(), cast);
}

}  // namespace shardmesh
