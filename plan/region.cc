#include "shardmesh/plan/region.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "shardmesh/core/hash.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/plan/lattice.h"

namespace shardmesh {
namespace {

Range reach_of(std::int64_t first, const std::vector<Region::Axis>& axes,
               std::int64_t Region::Axis::*step) {
  Range reach{first, first + 1};
  for (const Region::Axis& axis : axes) {
    (axis.*step < 0 ? reach.start : reach.stop) += axis.*step * (axis.size - 1);
  }
  return reach;
}

/// Composes two regions that share their `to` side, by reading each `to` of `walked` as digits on
/// the axes of `inverted`. Gives up once it has done `budget` steps.
std::optional<Regions> look_up(const Region& walked, const Region& inverted, std::int64_t budget) {
  enum : std::uint8_t { kWalked, kFound, kRest, kDigit };
  Regions parts;
  append_ascending(inverted, parts);
  Regions found;
  for (const Region& part : parts) {
    Lattice start(Dims{walked.from, part.from, walked.to - part.to, 0});
    for (const Region::Axis& axis : walked.axes)
      start.add_axis(axis.size, Dims{axis.from, 0, axis.to, 0});
    Lattices points(std::move(start), budget);
    for (const Region::Axis& axis : part.axes) {
      points.divide(kRest, axis.to, kDigit);
      points.clip(kDigit, {0, axis.size});
      for (Lattice& lattice : points.all()) lattice.add(kFound, kDigit, axis.from);
    }
    points.clip(kRest, {0, 1});
    budget = points.budget();
    if (budget < 0) return std::nullopt;
    for (const Lattice& lattice : points.all()) {
      Region& region = found.emplace_back(Region{lattice.origin(kWalked), lattice.origin(kFound)});
      for (std::size_t k = 0; k < lattice.num_axes(); ++k) {
        region.axes.push_back({lattice.size(k), lattice.step(k, kWalked), lattice.step(k, kFound)});
      }
    }
  }
  return found;
}

}  // namespace

Region Region::run(std::int64_t from, std::int64_t to, std::int64_t size) {
  return {from, to, {{size, 1, 1}}};
}

std::int64_t Region::num_elements() const {
  std::int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

Range Region::from_reach() const { return reach_of(from, axes, &Axis::from); }
Range Region::to_reach() const { return reach_of(to, axes, &Axis::to); }

Region Region::reversed() const {
  Region other{to, from, axes};
  for (Axis& axis : other.axes) std::swap(axis.from, axis.to);
  return other;
}

Region Region::with_itself() const {
  Region own{from, from, axes};
  for (Axis& axis : own.axes) axis.to = axis.from;
  return own;
}

Region Region::to_dense(std::int64_t first) const {
  Region dense{from, first, axes};
  std::int64_t step = num_elements();
  for (Axis& axis : dense.axes) axis.to = step /= axis.size;
  return dense;
}

void Region::simplify() {
  std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
  for (Axis& axis : axes) {
    if (axis.to >= 0) continue;
    from += axis.from * (axis.size - 1);
    to += axis.to * (axis.size - 1);
    axis = {axis.size, -axis.from, -axis.to};
  }
  std::ranges::sort(axes, std::greater(), &Axis::to);
  for (std::size_t k = axes.size(); k-- > 1;) {
    const Axis inner = axes[k];
    if (axes[k - 1].from != inner.from * inner.size || axes[k - 1].to != inner.to * inner.size)
      continue;
    axes[k - 1] = {axes[k - 1].size * inner.size, inner.from, inner.to};
    axes.erase(axes.begin() + static_cast<std::ptrdiff_t>(k));
  }
}

std::uint64_t hash_of(const Region& region) {
  Hasher hasher;
  hasher.add(region.from).add(region.to);
  for (const Region::Axis& axis : region.axes) hasher.add(axis.size).add(axis.from).add(axis.to);
  return hasher.value();
}

void append_ascending(Region region, Regions& out) {
  region.simplify();
  std::int64_t inner = 0;
  for (auto axis = region.axes.end(); axis != region.axes.begin();) {
    --axis;
    if (axis->to > inner) {
      inner += axis->to * (axis->size - 1);
      continue;
    }
    // These axes interleave, so the shortest is taken an index at a time.
    const auto shortest =
        std::ranges::min_element(axis, region.axes.end(), {}, &Region::Axis::size);
    const Region::Axis taken = *shortest;
    region.axes.erase(shortest);
    for (std::int64_t i = 0; i < taken.size; ++i) {
      append_ascending({region.from + i * taken.from, region.to + i * taken.to, region.axes}, out);
    }
    return;
  }
  out.push_back(std::move(region));
}

// Either region can be looked up in the other, and one way may give far fewer parts.
void compose(const Region& first, const Region& second, Regions& out) {
  if (intersect(first.to_reach(), second.from_reach()).empty()) return;
  const Region back = second.reversed();
  constexpr std::int64_t kGrowth = 16;
  for (std::int64_t budget = 64; budget <= kGrowth * limits::kViewBoxes; budget *= kGrowth) {
    std::optional<Regions> best = look_up(first, back, budget);
    if (!best || best->size() > 1) {
      std::optional<Regions> other = look_up(back, first, budget);
      if (other && (!best || other->size() < best->size())) {
        for (Region& region : *other) region = region.reversed();
        best = std::move(other);
      }
    }
    if (!best) continue;
    for (Region& region : *best) out.emplace_back(std::move(region)).simplify();
    return;
  }
  refuse_boxes();
}

Regions fold(const Regions& regions) {
  Regions folded;
  for (std::size_t first = 0, last = 0; first < regions.size(); first = last) {
    Region& series = folded.emplace_back(regions[first]);
    Region::Axis step{1, 0, 0};
    for (last = first + 1; last < regions.size() && regions[last].axes == series.axes; ++last) {
      const Region::Axis next{step.size + 1, regions[last].from - regions[last - 1].from,
                              regions[last].to - regions[last - 1].to};
      if (step.size > 1 && (next.from != step.from || next.to != step.to)) break;
      step = next;
    }
    if (step.size > 1) series.axes.insert(series.axes.begin(), step);
  }
  return folded;
}

Regions combine(std::span<const Regions> dims, const Dims& from_strides, const Dims& to_strides) {
  Regions all(1);
  for (std::size_t d = 0; d < dims.size(); ++d) {
    if (std::ssize(all) * std::ssize(dims[d]) > limits::kViewBoxes) refuse_boxes();
    for (const Region& outer : std::exchange(all, {})) {
      for (const Region& part : dims[d]) {
        Region& region = all.emplace_back(outer);
        region.from += part.from * from_strides[d];
        region.to += part.to * to_strides[d];
        for (const Region::Axis& axis : part.axes) {
          if (axis.size == 1) continue;
          region.axes.push_back({axis.size, axis.from * from_strides[d], axis.to * to_strides[d]});
        }
      }
    }
  }
  for (Region& region : all) region.simplify();
  return all;
}

RegionFinder::RegionFinder(const Regions& regions) {
  for (const Region& region : regions) {
    for (const Region::Axis& axis : region.axes) pitch_ = std::max(pitch_, std::abs(axis.from));
  }
  for (const Region& region : regions) {
    by_element_.push_back({region.from_reach(), 0, by_element_.size()});
    by_column_.push_back({columns(region), 0, by_column_.size()});
  }
  for (Entries* entries : {&by_element_, &by_column_}) {
    std::ranges::sort(*entries, {}, [](const Entry& entry) { return entry.reach.start; });
    std::int64_t furthest = INT64_MIN;
    for (Entry& entry : *entries) entry.furthest = furthest = std::max(furthest, entry.reach.stop);
  }
}

Range RegionFinder::columns(const Region& region) const {
  const std::int64_t start = region.from_reach().start % pitch_;
  std::int64_t stop = start + 1;
  for (const Region::Axis& axis : region.axes)
    stop += std::abs(axis.from) % pitch_ * (axis.size - 1);
  return stop > pitch_ ? Range{0, pitch_} : Range{start, stop};
}

std::vector<std::size_t> RegionFinder::near(const Region& region) const {
  const auto candidates = [](const Entries& entries, Range range) {
    const auto first = std::ranges::upper_bound(entries, range.start, {}, &Entry::furthest);
    const auto starts_before = [&](const Entry& entry) { return entry.reach.start < range.stop; };
    return std::pair(std::span(first, std::partition_point(first, entries.end(), starts_before)),
                     range);
  };
  const auto [entries, range] =
      std::min(candidates(by_element_, region.to_reach()),
               candidates(by_column_, columns(region.reversed())),
               [](const auto& a, const auto& b) { return a.first.size() < b.first.size(); });
  std::vector<std::size_t> found;
  for (const Entry& entry : entries) {
    if (entry.reach.stop > range.start) found.push_back(entry.index);
  }
  std::ranges::sort(found);
  return found;
}

}  // namespace shardmesh
