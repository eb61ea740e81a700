#include "shardmesh/compat/tpu_cores.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

/// The entries of a location, from the fastest to the slowest in an id.
constexpr std::array<std::size_t, 4> kMinorToMajor = {3, 0, 1, 2};

}  // namespace

void TpuCores::set_topology(const Dims& bounds) {
  std::int64_t room = limits::kDevices;
  for (const std::int64_t bound : bounds) room = bound < 1 ? 0 : room / bound;
  if (bounds.size() != 4 || room == 0) {
    fail(
        "SetTPUTopology: the bounds are {}; give the chips along x, y and z and the cores on a "
        "chip, each 1 or more, with at most {} cores in all",
        to_string(bounds), limits::kDevices);
  }
  const std::lock_guard lock(mutex_);
  bounds_ = {bounds[0], bounds[1], bounds[2], bounds[3]};
}

TpuCores::Bounds TpuCores::bounds(std::string_view operation) const {
  const std::lock_guard lock(mutex_);
  if (!bounds_) {
    fail(
        "{}: no TPU topology is declared, and there is no TPU back end to ask; call SetTPUTopology",
        operation);
  }
  return *bounds_;
}

std::vector<Dims> TpuCores::locations_of(const Dims& ids) const {
  const Bounds torus = bounds("TPUCoreIDsToLocations");
  std::vector<Dims> locations;
  for (const std::int64_t id : ids) {
    Dims& location = locations.emplace_back(torus.size());
    std::int64_t rest = id;
    for (const std::size_t d : kMinorToMajor) {
      location[d] = rest % torus[d];
      rest /= torus[d];
    }
    if (id < 0 || rest != 0) {
      fail("TPUCoreIDsToLocations: topology ({}) has no core {}; ids count from 0",
           fmt::join(torus, ", "), id);
    }
  }
  return locations;
}

Dims TpuCores::ids_at(const std::vector<Dims>& locations) const {
  const Bounds torus = bounds("TPUCoreLocationsToIDs");
  const auto within = [](std::int64_t index, std::int64_t bound) {
    return index >= 0 && index < bound;
  };
  Dims ids;
  for (const Dims& location : locations) {
    if (!std::equal(location.begin(), location.end(), torus.begin(), torus.end(), within)) {
      fail("TPUCoreLocationsToIDs: topology ({}) has no location {}; give x, y, z and core, from 0",
           fmt::join(torus, ", "), to_string(location));
    }
    std::int64_t& id = ids.emplace_back(0);
    std::int64_t stride = 1;
    for (const std::size_t d : kMinorToMajor) {
      id += stride * location[d];
      stride *= torus[d];
    }
  }
  return ids;
}

void TpuCores::set_ids(const std::string& mesh_name, Dims ids) {
  Dims sorted = ids;
  std::sort(sorted.begin(), sorted.end());
  for (std::size_t i = 0; i < sorted.size(); ++i) {
    if (sorted[i] >= 0 && (i == 0 || sorted[i] != sorted[i - 1])) continue;
    fail("SetTPUCoreIDs: id {} is {}; ids are distinct and 0 or more", sorted[i],
         sorted[i] < 0 ? "negative" : "listed twice");
  }
  const std::lock_guard lock(mutex_);
  if (!mesh_name.empty() && ids_.contains(mesh_name)) {
    fail("SetTPUCoreIDs: mesh {} already has core ids; use another name, or ClearTPUCoreIDs",
         quote(mesh_name));
  }
  ids_[mesh_name] = std::move(ids);
}

Dims TpuCores::ids(const std::string& mesh_name) const {
  const std::lock_guard lock(mutex_);
  const auto found = ids_.find(ids_.contains(mesh_name) ? mesh_name : "");
  if (found == ids_.end()) {
    fail("GetTPUCoreIDs: mesh {} has no core ids, and there is no default; call SetTPUCoreIDs",
         quote(mesh_name));
  }
  return found->second;
}

void TpuCores::clear_ids() {
  const std::lock_guard lock(mutex_);
  ids_.clear();
}

}  // namespace shardmesh
