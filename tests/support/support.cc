#include "shardmesh/tests/support/support.h"

#include <algorithm>
#include <numeric>

namespace shardmesh::testing {

std::int64_t Random::between(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
}

Dims Random::permutation(std::int64_t n) {
  Dims order(n);
  std::iota(order.begin(), order.end(), 0);
  for (std::int64_t i = n - 1; i > 0; --i) std::swap(order[i], order[between(0, i)]);
  return order;
}

std::vector<MeshAxis> Random::axes(std::int64_t most_devices) {
  std::vector<MeshAxis> drawn;
  for (std::int64_t count = between(1, 3); std::ssize(drawn) < count;) {
    const std::int64_t size = std::min(most_devices, one_in(8) ? 1 : between(2, 4));
    drawn.push_back({std::string(1, "xyz"[drawn.size()]), size});
    most_devices /= size;
  }
  return drawn;
}

Dims Random::parts(std::int64_t total, std::int64_t count) {
  Dims cuts = {total};
  while (std::ssize(cuts) < count) cuts.push_back(between(0, total));
  std::sort(cuts.begin(), cuts.end());
  std::adjacent_difference(cuts.begin(), cuts.end(), cuts.begin());
  return cuts;
}

Layout Random::layout(const Mesh& mesh, const Dims& shape,
                      const std::vector<Reduction>& reductions) {
  std::vector<Split> splits(shape.size());
  Dims pieces(shape.size(), 1);
  Partial partial;
  for (const std::int64_t a : permutation(std::ssize(mesh.axes()))) {
    const MeshAxis& axis = mesh.axes()[a];
    if (!reductions.empty() && one_in(4)) {
      partial.axes.push_back(axis.name);
      partial.reduction = reductions[between(0, std::ssize(reductions) - 1)];
    } else if (!shape.empty() && !one_in(4)) {
      const std::int64_t d = between(0, std::ssize(shape) - 1);
      splits[d].axes.push_back(axis.name);
      pieces[d] *= axis.size;
    }
  }
  for (std::size_t d = 0; d < shape.size(); ++d) {
    Split& split = splits[d];
    if (split.axes.empty() || one_in(3)) continue;
    if (one_in(6)) {
      split.sizes = parts(shape[d], pieces[d]);
      continue;
    }
    if (one_in(8)) {
      split.ranges.resize(pieces[d]);
      std::int64_t at = 0;
      for (const std::int64_t size : parts(shape[d], between(1, 8))) {
        split.ranges[between(0, pieces[d] - 1)].push_back({at, at + size});
        at += size;
      }
      continue;
    }
    if (shape[d] % (2 * pieces[d]) == 0 && one_in(2)) {
      split.rule = SplitRule::kZigzag;
      continue;
    }
    split.rule = static_cast<SplitRule>(between(0, 3));
    if (one_in(2)) split.block = between(2, 5);
    if (one_in(2)) split.segments = parts(shape[d], between(1, 3));
    if (!split.segments.empty() && one_in(3)) {
      split.block = 1;
      while (split.blocks.size() < split.segments.size()) split.blocks.push_back(between(1, 3));
    }
    split.repeat = split.rule != SplitRule::kCyclic && one_in(3);
  }
  return {splits, mesh, partial};
}

Dims Random::factors(std::int64_t total) {
  Dims shape;
  for (std::int64_t tries = between(0, 6); tries > 0 && shape.size() < 2; --tries) {
    if (const std::int64_t size = between(1, 9); total % size == 0)
      total /= shape.emplace_back(size);
  }
  shape.push_back(total);
  return shape;
}

Region Random::region(std::int64_t from, std::int64_t to) {
  for (;;) {
    Region region{between(0, from - 1), between(0, to - 1)};
    const auto step = [&](std::int64_t count) {
      return one_in(2) ? between(-2, 3) : between(-count, count) / 4;
    };
    for (std::int64_t k = between(0, 3); k > 0; --k)
      region.axes.push_back({between(1, 9), step(from), step(to)});
    if (region.axes.size() < 2 && !one_in(50)) continue;
    if (intersect(region.from_reach(), {0, from}) == region.from_reach() &&
        intersect(region.to_reach(), {0, to}) == region.to_reach() &&
        std::ssize(pairs_of({region})) == region.num_elements() &&
        std::ssize(pairs_of({region.reversed()})) == region.num_elements()) {
      return region;
    }
  }
}

std::map<std::int64_t, std::int64_t> pairs_of(const Regions& regions) {
  std::map<std::int64_t, std::int64_t> pairs;
  for (const Region& region : regions) {
    for (std::int64_t i = 0; i < region.num_elements(); ++i) {
      std::int64_t from = region.from;
      std::int64_t to = region.to;
      std::int64_t rest = i;
      for (const Region::Axis& axis : region.axes) {
        from += rest % axis.size * axis.from;
        to += rest % axis.size * axis.to;
        rest /= axis.size;
      }
      pairs[to] = from;
    }
  }
  return pairs;
}

Dims global_indices(const Layout& layout, const Dims& shape, std::int64_t position) {
  Dims indices = {0};
  const ShardRanges ranges = layout.shard_ranges(shape, position);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    Dims deeper;
    for (const std::int64_t outer : indices) {
      for (const Range& range : ranges[d]) {
        for (auto i = range.start; i < range.stop; ++i) deeper.push_back(outer * shape[d] + i);
      }
    }
    indices = std::move(deeper);
  }
  return indices;
}

}  // namespace shardmesh::testing
