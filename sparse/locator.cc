#include "shardmesh/sparse/locator.h"

#include <algorithm>
#include "shardmesh/layout/axis_roles.h"

namespace shardmesh {

Locator::Locator(const Layout& layout, const Dims& shape)
    : replicas_(replica_axes(layout)), pending_(layout.mesh(), layout.partial().axes) {
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
    dims_.push_back({Partition(layout.mesh(), layout.split(d), shape[d])});
  }
}

void Locator::Dim::move_to(std::int64_t index) {
  const auto found = seen.upper_bound(index);
  if (found != seen.end() && found->second.range.start <= index) {
    run = found->second;
    return;
  }
  run = {partition.find(index)};
  run.position = partition.position_of(run.piece);
  seen.emplace_hint(found, run.range.stop, run);
}

std::int64_t Locator::cell(std::span<const std::int64_t> index) {
  bool moved = false;
  for (std::size_t d = 0; d < dims_.size(); ++d) {
    Dim& dim = dims_[d];
    if (index[d] >= dim.run.range.start && index[d] < dim.run.range.stop) continue;
    dim.move_to(index[d]);
    moved = true;
  }
  if (!moved) return cell_;
  cell_ = 0;
  for (const Dim& dim : dims_) {
    cell_ =
        cell_ * dim.partition.num_groups() + dim.partition.group(dim.run.segment, dim.run.piece);
  }
  return cell_;
}

Dims Locator::holders() const {
  Dims positions(replicas_.size());
  for (std::int64_t r = 0; r < replicas_.size(); ++r) positions[r] = replicas_.offset_of(r);
  for (const Dim& dim : dims_) {
    const Range twins = dim.partition.twins(dim.run.segment, dim.run.piece);
    Dims more;
    for (std::int64_t piece = twins.start; piece < twins.stop; ++piece) {
      for (const std::int64_t p : positions) more.push_back(p + dim.partition.position_of(piece));
    }
    positions = std::move(more);
  }
  return positions;
}

std::int64_t Locator::pending_offset(std::int64_t position) const {
  return pending_.offset_of(pending_.index_of(position));
}

void Locator::to_local(std::span<const std::int64_t> index, std::int64_t position,
                       Dims& local) const {
  local.resize(dims_.size());
  for (std::size_t d = 0; d < dims_.size(); ++d) {
    const Dim& dim = dims_[d];
    const std::int64_t piece = dim.partition.piece_of(position);
    local[d] = dim.locals.try_emplace(piece, dim.partition, piece).first->second(index[d]);
  }
}

ShardOrigin::ShardOrigin(ShardRanges ranges) : ranges_(std::move(ranges)) {
  for (const std::vector<Range>& dim : ranges_) {
    Dims& stops = local_stops_.emplace_back();
    for (const Range& range : dim)
      stops.push_back((stops.empty() ? 0 : stops.back()) + range.size());
  }
}

void ShardOrigin::to_global(std::span<const std::int64_t> local, Dims& global) const {
  global.resize(local.size());
  for (std::size_t d = 0; d < local.size(); ++d) {
    const Dims& stops = local_stops_[d];
    const auto stop = std::upper_bound(stops.begin(), stops.end(), local[d]);
    global[d] = ranges_[d][stop - stops.begin()].stop - (*stop - local[d]);
  }
}

}  // namespace shardmesh
