#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "shardmesh/quantize/format.h"
#include "shardmesh/quantize/rect.h"

namespace shardmesh::quantize {

/// The blocks along one dimension. They start afresh at each fused part, so parts of 200 and 100 in
/// blocks of 128 have blocks that start at 0, 128 and 200. Past its size a ruler repeats, which
/// numbers the blocks of a stack of matrices.
class Ruler {
 public:
  /// `side` may be kWholeSide. The `parts`, if any, add up to `size`.
  Ruler(std::int64_t size, std::int64_t side, const Dims& parts = {});

  std::int64_t size() const { return starts_.back(); }
  std::int64_t num_blocks() const { return first_blocks_.back(); }
  /// The length of the longest block.
  std::int64_t longest() const { return longest_; }
  bool has_one_block_per_part() const { return one_per_part_; }

  std::int64_t block_at(std::int64_t index) const;
  /// `block` may be one past the last.
  std::int64_t start_of(std::int64_t block) const;
  /// The first edge of a block at or after `index`.
  std::int64_t next_edge(std::int64_t index) const {
    return index == 0 ? 0 : start_of(block_at(index - 1) + 1);
  }
  bool is_edge(std::int64_t index) const { return next_edge(index) == index; }
  /// The blocks that `range`, which is not empty, touches.
  Range blocks_over(Range range) const {
    return {block_at(range.start), block_at(range.stop - 1) + 1};
  }
  /// The indices of the blocks that lie wholly in `range`.
  Range inner(Range range) const;
  /// The indices of the blocks that `range` touches.
  Range outer(Range range) const {
    return {start_of(block_at(range.start)), next_edge(range.stop)};
  }
  /// The end of the fused part that holds `index`.
  std::int64_t end_of_part(std::int64_t index) const;

  /// Whether the two have the same edges.
  bool operator==(const Ruler& other) const;

 private:
  Dims starts_{0};        // Of each part that is not empty, and then the size.
  Dims first_blocks_{0};  // Likewise.
  std::int64_t longest_ = 1;
  bool one_per_part_ = true;
};

/// The size of a stack of matrices: a tensor whose leading dimensions are taken as one.
struct Stack {
  std::int64_t matrices;
  std::int64_t rows;
  std::int64_t columns;

  Rect all() const { return {{0, matrices * rows}, {0, columns}}; }
};

/// The blocks of a tensor, which lie on its last two dimensions.
struct Blocks {
  Blocks(const Dims& shape, const BlockShape& block, const FusedParts& parts = {});

  Stack values() const { return {matrices, rows.size(), columns.size()}; }
  /// With one element for each block.
  Stack scales() const { return {matrices, rows.num_blocks(), columns.num_blocks()}; }
  std::int64_t largest() const { return rows.longest() * columns.longest(); }

  Rect over(const Rect& r) const {
    return {rows.blocks_over(r.rows), columns.blocks_over(r.columns)};
  }
  Rect inner(const Rect& r) const { return {rows.inner(r.rows), columns.inner(r.columns)}; }
  Rect outer(const Rect& r) const { return {rows.outer(r.rows), columns.outer(r.columns)}; }
  /// Cuts at the edges of matrices and fused parts, so that each piece has evenly spaced blocks.
  Rects cut_at_parts(const Rect& rect) const;

  std::int64_t matrices;
  Ruler rows;
  Ruler columns;
};

/// Throws InvalidArgument, naming `operation`, unless values of `shape` can have the format.
void check_quantized_shape(std::string_view operation, const Dims& shape,
                           const QuantizedFormat& format);

Dims codes_shape(const Dims& shape, const QuantizedFormat& format);
Dims scales_shape(const Dims& shape, const QuantizedFormat& format);
inline Dims global_scale_shape(const Dims& shape) { return {shape.begin(), shape.end() - 2}; }

}  // namespace shardmesh::quantize
