#include "shardmesh/sync/catalogue/extent.h"

#include <fmt/format.h>

namespace shardmesh::sync {

Extent extent_of(Bounds bounds) {
  Extent extent(bounds.size() / 2);
  for (std::size_t d = 0; d < extent.size(); ++d) extent[d] = {bounds[2 * d], bounds[2 * d + 1]};
  return extent;
}

Dims sizes_of(const Extent& extent) {
  Dims sizes(extent.size());
  std::ranges::transform(extent, sizes.begin(), &Range::size);
  return sizes;
}

bool contains(const Extent& outer, const Extent& inner) {
  return std::ranges::equal(outer, inner,
                            [](Range a, Range b) { return !b.empty() && intersect(a, b) == b; });
}

Extent take_from(Extent extent, Bounds taken, std::vector<Extent>& left) {
  for (std::size_t d = 0; d < extent.size(); ++d) {
    const Range all = extent[d];
    const Range both = intersect(all, {taken[2 * d], taken[2 * d + 1]});
    for (const Range rest : {Range{all.start, both.start}, Range{both.stop, all.stop}}) {
      if (!rest.empty()) left.emplace_back(extent)[d] = rest;
    }
    extent[d] = both;
  }
  return extent;
}

std::string to_string(const Extent& extent) {
  std::string text;
  for (const Range range : extent)
    text += fmt::format("{}{}:{}", text.empty() ? "" : ", ", range.start, range.stop);
  return "[" + text + "]";
}

}  // namespace shardmesh::sync
