#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/core/shape.h"

namespace shardmesh::quantize {

/// Part of a stack of matrices, whose rows are numbered on from one matrix to the next.
struct Rect {
  Range rows;
  Range columns;

  bool empty() const { return rows.empty() || columns.empty(); }
  std::int64_t area() const { return empty() ? 0 : rows.size() * columns.size(); }
  Rect operator&(const Rect& other) const {
    return {intersect(rows, other.rows), intersect(columns, other.columns)};
  }
  bool operator==(const Rect&) const = default;
};

using Rects = std::vector<Rect>;

std::int64_t area_of(const Rects& rects);

/// What lies in any of `kept` and in none of `taken`, as few and disjoint rectangles.
Rects subtract(const Rects& kept, const Rects& taken);

}  // namespace shardmesh::quantize
