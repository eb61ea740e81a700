#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardmesh/core/shape.h"

namespace shardmesh::sync {

/// A box of a tensor: a range of indices in each dimension.
using Extent = std::vector<Range>;
/// The same, as messages hold it: a start and a stop for each dimension.
using Bounds = std::span<const std::int64_t>;

Extent extent_of(Bounds bounds);
Dims sizes_of(const Extent& extent);

/// Box number `index` of a list whose boxes have `rank` dimensions.
template <class List>
Bounds bounds_at(const List& list, std::size_t index, std::size_t rank) {
  return {list.data() + 2 * rank * index, 2 * rank};
}

template <class List>
void append_bounds(const Extent& extent, List& list) {
  for (const Range range : extent) {
    list.Add(range.start);
    list.Add(range.stop);
  }
}

inline bool meets(const Extent& a, Bounds b) {
  for (std::size_t d = 0; d < a.size(); ++d) {
    if (intersect(a[d], {b[2 * d], b[2 * d + 1]}).empty()) return false;
  }
  return true;
}

bool contains(const Extent& outer, const Extent& inner);

/// Removes `taken` from `extent`, which it meets, and appends what is left. Returns what it took.
Extent take_from(Extent extent, Bounds taken, std::vector<Extent>& left);

/// As Python indexes: "[0:4, 2:8]".
std::string to_string(const Extent& extent);

}  // namespace shardmesh::sync
