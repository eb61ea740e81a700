#pragma once

#include <cstddef>
#include <cstdint>

#include "shardmesh/quantize/arithmetic.h"

namespace shardmesh::quantize {

enum class Work : std::uint8_t {
  kEncode,          ///< Measures whole blocks, and writes their codes and scales.
  kDecode,          ///< Writes values.
  kClear,           ///< Zeroes the table.
  kMeasure,         ///< Raises each block's entry in the table to its largest magnitude here.
  kEncodeMeasured,  ///< Writes codes, for the magnitudes in the table.
  kScales,          ///< Writes the scales of the magnitudes in the table.
  kGlobalScales,    ///< Likewise, for whole nvfp4 matrices.
};

/// A rectangle of elements in memory. Its rows and columns count from the task's first.
struct Port {
  std::byte* data;    ///< Of the element at `top` and `left`.
  std::int64_t down;  ///< In bytes.
  std::int64_t across;
  std::int64_t top;
  std::int64_t bottom;
  std::int64_t left;
  std::int64_t right;

  SHARDMESH_INLINE bool has(std::int64_t row, std::int64_t column) const {
    return row >= top && row < bottom && column >= left && column < right;
  }
  SHARDMESH_INLINE std::byte* at(std::int64_t row, std::int64_t column) const {
    return data + (row - top) * down + (column - left) * across;
  }
};

/// Work on a rectangle of values whose blocks are evenly spaced. It may start and end inside a
/// block, except with kEncode. Where there are no values, each block counts as one.
struct Task {
  Work work;
  Rule rule;
  DType dtype;  ///< Of the values.
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t block_rows = 1;
  std::int64_t block_columns = 1;
  /// Those of the first block that lie before the rectangle.
  std::int64_t rows_before = 0;
  std::int64_t columns_before = 0;

  Port values{};
  /// A Magnitude for each block. To encode nvfp4 it is the matrix's, and to decode it, its scale.
  Port table{};
  /// In a list that tasks share: the ports of codes, by the byte, and then those of scales. A task
  /// that reads has one of each, and a task that writes has one for each place that wants a part.
  std::uint32_t first_port = 0;
  std::uint32_t num_code_ports = 0;
  std::uint32_t num_scale_ports = 0;

  SHARDMESH_INLINE std::int64_t block_row(std::int64_t row) const {
    return (row + rows_before) / block_rows;
  }
  SHARDMESH_INLINE std::int64_t block_column(std::int64_t column) const {
    return (column + columns_before) / block_columns;
  }
  SHARDMESH_INLINE Magnitude& measured(std::int64_t row, std::int64_t column) const {
    return *reinterpret_cast<Magnitude*>(table.at(row, column));
  }
  /// 1, unless the format is nvfp4.
  SHARDMESH_INLINE float global_scale() const {
    if (rule.formula != Formula::kNvidia) return 1;
    return work == Work::kDecode ? *reinterpret_cast<const float*>(table.data)
                                 : global_scale_of(measured(0, 0));
  }
};

/// Does a task that has no values, for one block.
SHARDMESH_INLINE void work_on_table(const Task& task, const Port* ports, std::int64_t row,
                                    std::int64_t column) {
  Magnitude& largest = task.measured(row, column);
  if (task.work == Work::kClear) {
    largest = 0;
  } else if (task.work == Work::kScales) {
    store_scale(task.rule.scale_dtype, ports->at(row, column),
                scale_of(task.rule, largest, 1).scale);
  } else {
    store_scale(DType::kFloat32, ports->at(row, column), global_scale_of(largest));
  }
}

SHARDMESH_INLINE bool has_values(Work work) {
  return work != Work::kClear && work != Work::kScales && work != Work::kGlobalScales;
}

}  // namespace shardmesh::quantize
