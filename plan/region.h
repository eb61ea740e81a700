#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardmesh/core/shape.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// Pairs elements of one array with elements of another. Both are numbered in row-major order, so a
/// region knows no shapes, and a reshape leaves it as it is.
///
/// Columns 1 and 2 of a 3x4 matrix, as a 3x2 matrix, are `{1, 0, {{3, 4, 2}, {2, 1, 1}}}`.
struct Region {
  struct Axis {
    std::int64_t size;  ///< 1 or more.
    std::int64_t from;  ///< The step on each side; may be negative.
    std::int64_t to;

    bool operator==(const Axis&) const = default;
  };

  std::int64_t from = 0;  ///< The first element on each side.
  std::int64_t to = 0;
  std::vector<Axis> axes;

  /// `size` consecutive elements; 1 or more.
  static Region run(std::int64_t from, std::int64_t to, std::int64_t size);

  std::int64_t num_elements() const;
  /// From the lowest element of a side to past the highest.
  Range from_reach() const;
  Range to_reach() const;
  /// With its sides swapped.
  Region reversed() const;
  /// Pairs the elements of its `from` side with themselves.
  Region with_itself() const;
  /// Pairs the elements of its `from` side with `first` and on, in the row-major order of its axes.
  Region to_dense(std::int64_t first = 0) const;
  /// Keeps the pairs, but drops and merges axes where it can, and orders them so that `to` ascends.
  void simplify();

  bool operator==(const Region&) const = default;
};

using Regions = std::vector<Region>;

std::uint64_t hash_of(const Region& region);

/// Appends regions that pair x with z wherever `first` pairs x with y, and `second` y with z.
/// Neither may name a y twice. Throws InvalidArgument past `limits::kViewBoxes`.
void compose(const Region& first, const Region& second, Regions& out);

/// Appends the pairs of `region` in parts along which `to` ascends in row-major order.
void append_ascending(Region region, Regions& out);

/// Makes one region of each series that differs only by even steps in `from` and `to`.
Regions fold(const Regions& regions);

/// Every combination of one region for each dimension. Those number the indices of their dimension,
/// and the strides turn indices into element numbers.
Regions combine(std::span<const Regions> dims, const Dims& from_strides, const Dims& to_strides);

/// Finds, among many regions, those whose `from` side may meet the `to` side of another. It tells
/// apart both the rows and the columns of one array.
class RegionFinder {
 public:
  explicit RegionFinder(const Regions& regions);

  /// Their indices, ascending.
  std::vector<std::size_t> near(const Region& region) const;

 private:
  struct Entry {
    Range reach;
    std::int64_t furthest;  // The highest stop of this entry and those before it.
    std::size_t index;
  };
  using Entries = std::vector<Entry>;  // By start.

  /// The columns that a region's `from` side may touch.
  Range columns(const Region& region) const;

  std::int64_t pitch_ = 1;  // The length of a row.
  Entries by_element_;
  Entries by_column_;
};

}  // namespace shardmesh
#pragma GCC visibility pop
