#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardmesh/core/limits.h"
#include "shardmesh/core/shape.h"
#include "shardmesh/plan/region.h"

namespace shardmesh {

/// A box of points, with some *coordinates* that each change by a fixed step along each axis. The
/// coordinates stand for element numbers or indices. It is never empty, and has no axis of size 1.
class Lattice {
 public:
  /// One point.
  explicit Lattice(Dims origin) : count_(origin.size()), words_(std::move(origin)) {}

  /// Adds an axis as the innermost one.
  void add_axis(std::int64_t size, std::span<const std::int64_t> steps);

  std::size_t num_coordinates() const { return count_; }
  std::size_t num_axes() const { return (words_.size() - count_) / (count_ + 1); }
  std::int64_t size(std::size_t axis) const { return words_[at(axis)]; }
  std::int64_t num_points() const;
  std::span<const std::int64_t> steps(std::size_t axis) const {
    return std::span(words_).subspan(at(axis) + 1, count_);
  }
  std::int64_t step(std::size_t axis, std::size_t c) const { return words_[at(axis) + 1 + c]; }
  std::int64_t origin(std::size_t c) const { return words_[c]; }
  /// From the lowest value of a coordinate to past the highest.
  Range reach(std::size_t c) const;

  /// Makes coordinate `c` equal to coordinate `other` plus `offset`.
  void assign(std::size_t c, std::size_t other, std::int64_t offset);
  /// Adds `factor` times coordinate `other` to coordinate `c`.
  void add(std::size_t c, std::size_t other, std::int64_t factor);

 private:
  friend class Lattices;

  std::size_t at(std::size_t axis) const { return count_ + axis * (count_ + 1); }
  /// With only some indices of an axis.
  Lattice narrowed(std::size_t axis, Range range) const;
  /// Makes two axes of one whose size is a multiple of `inner`.
  void factor(std::size_t axis, std::int64_t inner);

  std::size_t count_;
  Dims words_;  // The origin, and then each axis's size and steps.
};

/// Disjoint lattices, which are cut as little as each operation allows. The cuts depend on nothing
/// but the operations, so all ranks make the same.
class Lattices {
 public:
  /// After `budget` steps of work it stops, and its content means nothing.
  explicit Lattices(Lattice first, std::int64_t budget = limits::kViewBoxes) : budget_(budget) {
    all_.push_back(std::move(first));
  }

  /// Keeps the points whose coordinate `c` is in `range`.
  void clip(std::size_t c, Range range);
  /// Divides coordinate `c`, which keeps the remainder, from 0 on. Coordinate `quotient` gets the
  /// rest.
  ///
  /// The numbers 2 to 13, divided by 4, become a 3x4 box by factoring. Its rows wrap around after
  /// two columns, so it is then cut into two boxes of 3x2.
  void divide(std::size_t c, std::int64_t divisor, std::size_t quotient);
  /// Turns the element number in coordinate `first + shape.size() - 1` into indices, from `first`
  /// on.
  void unravel(std::size_t first, const Dims& shape);

  std::vector<Lattice>& all() { return all_; }
  /// Negative if it has run out.
  std::int64_t budget() const { return budget_; }
  /// `all`, or an InvalidArgument if the budget has run out.
  std::vector<Lattice>& checked();

 private:
  void add_clipped(Lattice lattice, std::size_t c, Range range);
  void add_divided(Lattice lattice, std::size_t c, std::int64_t divisor, std::size_t quotient);

  std::vector<Lattice> all_;
  std::int64_t budget_;
};

/// Throws the InvalidArgument for `limits::kViewBoxes`.
[[noreturn]] void refuse_boxes();

/// A region's pairs, with a coordinate for each dimension of `from`, and then for each of `to`.
std::vector<Lattice> unravel(const Region& region, const Dims& from, const Dims& to);

}  // namespace shardmesh
