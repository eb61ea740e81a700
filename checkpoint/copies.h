#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/plan/box_op.h"
#include "shardmesh/plan/region.h"

/// The geometry of reading and writing. A *copy* is a BoxOp with one source, at base 0, and one
/// destination, at base 1.
namespace shardmesh::checkpoint {

/// Some of a tensor's elements, as they lie in memory or in a file.
struct Portion {
  ShardRanges ranges;
  DType dtype;
  Dims strides;  ///< In elements.

  static Portion dense(ShardRanges ranges, DType dtype);
};

/// From the elements of a tensor of `shape` to their offsets in a dense array of `ranges`.
Regions regions_of(const ShardRanges& ranges, const Dims& shape);

/// The copies that move what the two have in common.
std::vector<BoxOp> copies_between(const Portion& from, const Portion& to);

/// The copy that a region of element offsets stands for. Its source must ascend along its axes.
BoxOp copy_of(const Region& region, DType from, DType to);

enum class CopyEnd : std::uint8_t { kSource, kDestination };

/// The bytes from the first that a copy touches at one end to past the last. That end is part of a
/// dense portion, here and below.
Range reach(const BoxOp& copy, CopyEnd end);

/// Appends the parts of `copy` that touch `window`, a range of bytes at one end, with addresses
/// there counted from the window's start.
void append_window(const BoxOp& copy, CopyEnd end, Range window, std::vector<BoxOp>& out);

/// Whether the copies amount to one `memcpy`.
bool is_one_run(const std::vector<BoxOp>& copies);

/// Runs copies within host memory.
void copy_on_host(std::vector<BoxOp> copies, std::span<void* const> bases);
void copy_on_host(std::vector<BoxOp> copies, const char* from, char* to);

/// Finds a stored tensor's shards by the indices that they hold.
class ShardFinder {
 public:
  explicit ShardFinder(const StoredTensor& tensor);

  /// The shards that hold any element of `wanted`.
  std::vector<std::size_t> find(const ShardRanges& wanted) const;

 private:
  struct Span {
    Range range;
    std::size_t piece;
  };

  const StoredTensor& tensor_;
  std::vector<std::vector<Span>> spans_;  // By dimension, ascending.
};

}  // namespace shardmesh::checkpoint
