#include "shardmesh/plan/mosaic.h"

#include <map>
#include <tuple>
#include <utility>

#include "shardmesh/core/hash.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/plan/lattice.h"

namespace shardmesh {
namespace {

/// Calls `visit(patch, index of a region, what the two compose to)` wherever they meet.
template <class Visit>
void for_each_meeting(const std::vector<Mosaic::Patch>& patches, const Regions& regions,
                      Visit visit) {
  const RegionFinder finder(regions);
  Regions met;
  std::int64_t count = 0;
  for (const Mosaic::Patch& patch : patches) {
    for (const std::size_t r : finder.near(patch.region)) {
      compose(patch.region, regions[r], met);
      count += std::ssize(met);
      if (count > limits::kViewBoxes) refuse_boxes();
      for (Region& region : met) visit(patch, r, std::move(region));
      met.clear();
    }
  }
}

}  // namespace

Mosaic::Mosaic(Dims shape, std::vector<Patch> patches)
    : shape_(std::move(shape)), patches_(std::move(patches)) {
  Hasher hasher;
  hasher.add_all(shape_);
  for (const Patch& patch : patches_) {
    hasher.add(patch.tensor).add(hash_of(patch.region));
    if (patch.fill) hasher.add_all(*patch.fill);
  }
  hash_ = hasher.value();
}

Mosaic Mosaic::whole(const Dims& shape) {
  if (num_elements(shape) == 0) return {shape, {}};
  Region all = Region::run(0, 0, num_elements(shape));
  all.simplify();
  return {shape, {{std::move(all)}}};
}

std::vector<Mosaic::Patch> Mosaic::select(const Regions& regions) const {
  std::vector<Patch> selected;
  for_each_meeting(patches_, regions, [&](const Patch& patch, std::size_t, Region region) {
    selected.push_back({std::move(region), patch.tensor, patch.fill});
  });
  return selected;
}

std::vector<Passage> passages_between(const Mosaic& from, const Mosaic& to) {
  Regions targets;
  std::vector<std::size_t> tensors;
  for (const Mosaic::Patch& patch : to.patches()) {
    if (patch.fill) continue;
    targets.push_back(patch.region.reversed());
    tensors.push_back(patch.tensor);
  }
  std::map<std::tuple<std::optional<Fill>, std::size_t, std::size_t>, Regions> found;
  for_each_meeting(
      from.patches(), targets, [&](const Mosaic::Patch& patch, std::size_t r, Region region) {
        found[{patch.fill, patch.fill ? 0 : patch.tensor, tensors[r]}].push_back(std::move(region));
      });
  std::vector<Passage> passages;
  passages.reserve(found.size());
  for (auto& [key, regions] : found) {
    passages.push_back({std::get<1>(key), std::get<2>(key), std::get<0>(key), std::move(regions)});
  }
  return passages;
}

Regions component_regions(const Layout& layout, const Dims& shape, std::int64_t position,
                          const Dims& strides) {
  std::vector<Regions> dims(shape.size());
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
    const Partition partition(layout.mesh(), layout.split(d), shape[d]);
    const std::int64_t piece = partition.piece_of(position);
    const LocalIndices local(partition, piece);
    for (std::int64_t s = 0; s < partition.num_segments(); ++s) {
      const Range held = partition.range(s, piece);
      if (held.empty()) continue;
      Region& run = dims[d].emplace_back(Region::run(held.start, local(held.start), held.size()));
      if (const Partition::Cycle& cycle = partition.cycle_of(s); cycle.turns > 1) {
        run.axes.push_back({cycle.turns, cycle.period, local(held.start + cycle.period) - run.to});
      }
    }
  }
  return combine(dims, dense_strides(shape), strides);
}

}  // namespace shardmesh
