#pragma once

#include <cstdint>
#include <span>

#include "shardmesh/runtime/cuda/box_table.h"

namespace shardmesh::box {

/// A job's items, and what orders its tiles among those of the others.
struct Course {
  std::uint32_t first_view;
  std::uint32_t anchor;  ///< The view whose addresses give the order.
  std::uint32_t items;
  std::uint32_t tile_items;
};

/// Fills in the strips and the grid of a table, which has a job for each course.
void cut_into_strips(std::span<const Course> courses, Table& table);

}  // namespace shardmesh::box
