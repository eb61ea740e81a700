#pragma once

// The table that tells the box kernel what to do. It needs no CUDA, so that tests can run the
// kernel's code on the CPU.

#include <cstdint>
#include <span>
#include <vector>

#include "shardmesh/plan/box_op.h"
#include "shardmesh/runtime/scalar.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not GPU functions.
namespace shardmesh::box {

inline constexpr std::uint32_t kThreads = 256;
/// Boxes with more dimensions than this, after merging, become several jobs.
inline constexpr std::uint32_t kDims = 4;
/// The most boxes in one woven job.
inline constexpr std::uint32_t kMostStrands = 64;
/// The elements in an item of a cast.
inline constexpr std::uint32_t kCastLanes = 4;

/// How a job's *items* are moved.
enum class Path : std::uint8_t {
  /// An item is `unit` aligned bytes. Also fills.
  kUnits,
  /// Like kUnits, for narrow boxes that lie side by side in one operand. Dimension 1 picks the box,
  /// so a warp covers whole lines of that operand.
  kWoven,
  /// An item is an aligned 16 bytes of a destination row, made from two aligned loads.
  kShifted,
  /// An item is a square of elements, which turns in shared memory.
  kTransposed,
  /// An item is `unit` elements, which are reduced or cast.
  kCompute,
};

/// Divides numbers below 2^31 with a multiplication.
struct Divisor {
  std::uint32_t value;
  std::uint32_t magic;
  std::uint32_t shift;

  static Divisor of(std::uint32_t value);
  SHARDMESH_INLINE std::uint32_t divide(std::uint32_t n) const {
#ifdef __CUDA_ARCH__
    return (__umulhi(n, magic) + n) >> shift;
#else
    return (static_cast<std::uint32_t>(std::uint64_t{n} * magic >> 32U) + n) >> shift;
#endif
  }
};

/// One operand of a job.
struct alignas(16) View {
  std::int64_t offset;
  std::int64_t base;
  /// Bytes from item to item, innermost dimension first. Offsets of 32 bits save registers.
  std::int32_t strides[kDims];
};

struct alignas(16) Job {
  Path path;
  std::uint8_t unit;
  std::uint8_t rank;
  DType from;
  DType to;
  Reduction reduction;
  std::uint32_t num_sources;
  std::uint32_t num_destinations;
  /// kShifted: the bytes in a row. kTransposed: the elements along dimensions 0 and 1.
  std::uint32_t lengths[2];
  Divisor extents[kDims - 1];  ///< In items; the outermost is not needed.
  Identity fill;
};

/// What one thread block does: some consecutive items of one job.
struct alignas(16) Tile {
  std::uint32_t job;
  std::uint32_t first_view;  ///< The job's sources, then its destinations.
  std::uint32_t first_item;
  std::uint32_t num_items;
};

/// The side of a transposed square, in elements.
SHARDMESH_INLINE constexpr std::uint32_t square_side(std::uint32_t unit) {
  return unit == 8 ? 32 : 64;
}

struct Table {
  std::vector<Job> jobs;
  std::vector<View> views;
  /// Tiles that touch the same lines are side by side, so each line is fetched once.
  std::vector<Tile> tiles;
  /// Whether every job moves aligned 16-byte units, which a leaner kernel can do.
  bool only_vectors = true;
};

/// Only the alignment of `bases` matters.
Table make_table(std::vector<BoxOp> ops, std::span<void* const> bases);

}  // namespace shardmesh::box
// NOLINTEND(modernize-avoid-c-arrays)
