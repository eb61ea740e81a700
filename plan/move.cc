#include "shardmesh/plan/move.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"

namespace shardmesh {

void Move::check(std::string_view operation) const {
  check_castable(operation, from.dtype, to.dtype);
  for (const Side* side : {&from, &to}) {
    check_shape(operation, shape, side->dtype);
    side->layout.check_shape(operation, shape);
    const Partial& partial = side->layout.partial();
    if (!partial.axes.empty()) check_reducible(operation, side->dtype, partial.reduction);
    if (side->placement.size() != side->layout.mesh().num_positions()) {
      fail("{}: the placement has {} positions, but mesh {} has {}; bind that mesh", operation,
           side->placement.size(), side->layout.mesh().summary(),
           side->layout.mesh().num_positions());
    }
  }
}

std::uint64_t Move::hash() const {
  Hasher hasher;
  hasher.add_all(shape);
  for (const Side* side : {&from, &to}) {
    hasher.add(side->dtype).add(side->layout.portable_hash()).add(side->placement.hash());
  }
  return hasher.value();
}

std::string Move::summary() const {
  return fmt::format("{} {} from {} to {}{}", name(from.dtype), to_string(shape),
                     from.layout.summary(), to.layout.summary(),
                     from.dtype == to.dtype ? "" : fmt::format(" as {}", name(to.dtype)));
}

}  // namespace shardmesh
