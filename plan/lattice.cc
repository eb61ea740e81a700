#include "shardmesh/plan/lattice.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "shardmesh/core/fail.h"

namespace shardmesh {
namespace {

std::int64_t floor_div(std::int64_t a, std::int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

/// What a step leaves over. `nearest` takes 9 modulo 10 to be one step back.
std::int64_t leftover(std::int64_t step, std::int64_t divisor, bool nearest) {
  const std::int64_t rest = step % divisor;
  if (!nearest || 2 * std::abs(rest) <= divisor) return rest;
  return rest < 0 ? rest + divisor : rest - divisor;
}

/// How many times the leftovers of a coordinate's steps cross a multiple of `divisor`.
std::int64_t count_wraps(const Lattice& lattice, std::size_t c, std::int64_t divisor,
                         bool nearest) {
  std::int64_t low = lattice.origin(c);
  std::int64_t high = low;
  for (std::size_t k = 0; k < lattice.num_axes(); ++k) {
    const std::int64_t rest = leftover(lattice.step(k, c), divisor, nearest);
    (rest < 0 ? low : high) += rest * (lattice.size(k) - 1);
  }
  return floor_div(high, divisor) - floor_div(low, divisor);
}

}  // namespace

void Lattice::add_axis(std::int64_t size, std::span<const std::int64_t> steps) {
  if (size == 1) return;
  words_.push_back(size);
  words_.insert(words_.end(), steps.begin(), steps.end());
}

std::int64_t Lattice::num_points() const {
  std::int64_t count = 1;
  for (std::size_t k = 0; k < num_axes(); ++k) count *= size(k);
  return count;
}

Range Lattice::reach(std::size_t c) const {
  Range range{origin(c), origin(c) + 1};
  for (std::size_t i = count_; i < words_.size(); i += count_ + 1) {
    const std::int64_t step = words_[i + 1 + c];
    (step < 0 ? range.start : range.stop) += step * (words_[i] - 1);
  }
  return range;
}

void Lattice::assign(std::size_t c, std::size_t other, std::int64_t offset) {
  for (std::size_t i = 0; i < words_.size(); i += count_ + 1) words_[i + c] = words_[i + other];
  words_[c] += offset;
}

void Lattice::add(std::size_t c, std::size_t other, std::int64_t factor) {
  for (std::size_t i = 0; i < words_.size(); i += count_ + 1)
    words_[i + c] += factor * words_[i + other];
}

Lattice Lattice::narrowed(std::size_t axis, Range range) const {
  Lattice part = *this;
  for (std::size_t c = 0; c < count_; ++c) part.words_[c] += range.start * step(axis, c);
  const auto first = part.words_.begin() + static_cast<std::ptrdiff_t>(at(axis));
  *first = range.size();
  if (range.size() == 1) part.words_.erase(first, first + static_cast<std::ptrdiff_t>(count_ + 1));
  return part;
}

void Lattice::factor(std::size_t axis, std::int64_t inner) {
  Dims outer = {size(axis) / inner};
  for (const std::int64_t step : steps(axis)) outer.push_back(step * inner);
  words_[at(axis)] = inner;
  words_.insert(words_.begin() + static_cast<std::ptrdiff_t>(at(axis)), outer.begin(), outer.end());
}

void Lattices::clip(std::size_t c, Range range) {
  for (Lattice& lattice : std::exchange(all_, {})) add_clipped(std::move(lattice), c, range);
}

// Along the axis with the longest step, the indices that lie wholly inside make one lattice. Those
// at the edges are clipped in turn.
void Lattices::add_clipped(Lattice lattice, std::size_t c, Range range) {
  const Range reach = lattice.reach(c);
  const Range inside = intersect(reach, range);
  if (--budget_ < 0 || inside.empty()) return;
  if (inside == reach) return all_.push_back(std::move(lattice));
  std::size_t axis = 0;
  for (std::size_t k = 1; k < lattice.num_axes(); ++k) {
    if (std::abs(lattice.step(k, c)) > std::abs(lattice.step(axis, c))) axis = k;
  }
  const std::int64_t size = lattice.size(axis);
  const std::int64_t step = std::abs(lattice.step(axis, c));
  const std::int64_t width = reach.size() - step * (size - 1);  // Of one index.
  // The indices whose lowest value is at least `low` and at most `high`.
  const auto between = [&](std::int64_t low, std::int64_t high) {
    const Range rising = intersect(
        {0, size}, {-floor_div(reach.start - low, step), floor_div(high - reach.start, step) + 1});
    return lattice.step(axis, c) > 0 ? rising : Range{size - rising.stop, size - rising.start};
  };
  const Range touching = between(inside.start - width + 1, inside.stop - 1);
  const Range whole = between(inside.start, inside.stop - width);
  for (std::int64_t i = touching.start; i < touching.stop && budget_ >= 0;) {
    const Range taken = i == whole.start && !whole.empty() ? whole : Range{i, i + 1};
    add_clipped(lattice.narrowed(axis, taken), c, range);
    i = taken.stop;
  }
}

void Lattices::divide(std::size_t c, std::int64_t divisor, std::size_t quotient) {
  for (Lattice& lattice : std::exchange(all_, {}))
    add_divided(std::move(lattice), c, divisor, quotient);
}

void Lattices::add_divided(Lattice lattice, std::size_t c, std::int64_t divisor,
                           std::size_t quotient) {
  if (--budget_ < 0) return;
  const std::int64_t wraps = count_wraps(lattice, c, divisor, false);
  const std::int64_t wraps_nearest = wraps == 0 ? 0 : count_wraps(lattice, c, divisor, true);
  for (std::size_t k = 0; std::min(wraps, wraps_nearest) > 0 && k < lattice.num_axes(); ++k) {
    // After a period, an axis has gone a multiple of the divisor.
    const std::int64_t period = divisor / std::gcd(lattice.step(k, c), divisor);
    const std::int64_t size = lattice.size(k);
    if (period == 1 || size < 2 * period) continue;
    const std::int64_t body = size - size % period;
    Lattice factored = lattice.narrowed(k, {0, body});
    factored.factor(k, period);
    add_divided(std::move(factored), c, divisor, quotient);
    if (body < size) add_divided(lattice.narrowed(k, {body, size}), c, divisor, quotient);
    return;
  }
  Dims& words = lattice.words_;
  words[quotient] = 0;
  for (std::size_t i = lattice.count_ + 1; i < words.size(); i += lattice.count_ + 1) {
    const std::int64_t rest = leftover(words[i + c], divisor, wraps_nearest < wraps);
    words[i + quotient] = (words[i + c] - rest) / divisor;
    words[i + c] = rest;
  }
  const Range reach = lattice.reach(c);
  for (std::int64_t q = floor_div(reach.start, divisor); q * divisor < reach.stop && budget_ >= 0;
       ++q) {
    Lattice shifted = lattice;
    shifted.words_[c] -= q * divisor;
    shifted.words_[quotient] = q;
    add_clipped(std::move(shifted), c, {0, divisor});
  }
}

void Lattices::unravel(std::size_t first, const Dims& shape) {
  for (std::size_t d = shape.size(); d-- > 1;) divide(first + d, shape[d], first + d - 1);
}

std::vector<Lattice>& Lattices::checked() {
  if (budget_ < 0) refuse_boxes();
  return all_;
}

void refuse_boxes() {
  fail(
      "the view cuts its tensors into more than {} strided boxes; relayout a part of the chain "
      "first",
      limits::kViewBoxes);
}

std::vector<Lattice> unravel(const Region& region, const Dims& from, const Dims& to) {
  const auto coordinates = [&](std::int64_t on_from, std::int64_t on_to) {
    Dims values(from.size() + to.size());
    if (!from.empty()) values[from.size() - 1] = on_from;
    if (!to.empty()) values.back() = on_to;
    return values;
  };
  Lattice lattice(coordinates(region.from, region.to));
  for (const Region::Axis& axis : region.axes)
    lattice.add_axis(axis.size, coordinates(axis.from, axis.to));
  Lattices parts(std::move(lattice), 4 * limits::kViewBoxes);
  parts.unravel(0, from);
  parts.unravel(from.size(), to);
  return std::move(parts.checked());
}

}  // namespace shardmesh
