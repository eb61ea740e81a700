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

inline constexpr std::uint32_t kThreads = 128;
/// The vectors that a thread of a plain copy has in flight.
inline constexpr std::uint32_t kVectorsAtOnce = 6;
/// A cast to half the width moves fewer bytes for each vector that it loads, so it loads more.
inline constexpr std::uint32_t kNarrowedAtOnce = 8;
/// Boxes with more dimensions than this, after merging, become several jobs.
inline constexpr std::uint32_t kDims = 4;
/// The rows that neighbouring threads take of one column of vectors.
inline constexpr std::uint32_t kWovenRowsAtOnce = 4;
inline constexpr std::uint32_t kMostVectorColumns = kThreads / kWovenRowsAtOnce;
/// The most operands of one woven job.
inline constexpr std::uint32_t kMostWovenViews = kThreads;
/// The most shared memory that a thread block takes. Six such blocks fit on a Hopper processor.
inline constexpr std::uint32_t kSharedBytes = 37 << 10;
/// The elements in an item of a cast.
inline constexpr std::uint32_t kCastLanes = 4;

/// How a job's *items* are moved. The *staged* paths fetch aligned vectors into images in
/// shared memory and flush aligned vectors from there, however the rows lie; their item is a tile.
enum class Path : std::uint8_t {
  /// An item is `unit` aligned bytes. Also fills.
  kUnits,
  /// An item is `unit` elements, which are reduced or cast.
  kCompute,
  /// Sums and averages of 16-bit and 32-bit floats whose sources have equal strides. An item is one
  /// aligned vector of each source. It may cast among those types.
  kSummed,
  /// Casts from float32 to a 16-bit float. An item is one aligned vector of the source.
  kNarrowed,
  /// Staged, for long rows that are not aligned. Dimension 0 counts bytes, and dimension 1 rows.
  kShifted,
  /// Staged, for casts of long rows that are not aligned. Dimension 0 counts elements.
  kConverted,
  /// Staged. The destinations are dense along dimension 0, and the source along dimension 1. It may
  /// cast.
  kTransposed,
  /// Staged, for several boxes whose short rows lie side by side. Dimension 0 counts rows, and a
  /// table of columns says where each `unit` bytes of a row go. It may cast, and then a unit is an
  /// element.
  kWoven,
  /// Likewise, for a copy of a few columns that are aligned vectors. It needs no staging.
  kWovenVectors,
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

/// Where an operand's part of a tile lies in shared memory. Its rows are as misaligned there as in
/// global memory, so the first begins up to 15 bytes after `start`. Destinations may share the
/// image of another operand, and then shift what they read.
struct alignas(16) Image {
  std::uint32_t start;
  std::uint32_t pitch;
  std::uint32_t width;  ///< The bytes in a whole row.
  std::int32_t global_pitch;
};

/// One operand of a job.
struct alignas(16) View {
  std::int64_t offset;
  std::int32_t base;
  std::uint32_t original;  ///< For kWoven: the job's view whose image this one shares, or itself.
  /// Bytes from item to item, innermost dimension first. Offsets of 32 bits save registers.
  std::int32_t strides[kDims];
  Image image;
};

/// A woven tile's shared memory begins with one of these for each view.
struct alignas(4) Spot {
  std::uint16_t image;  ///< Of the first row.
  std::uint16_t pitch;
};

/// One unit of a woven row: two of the job's views, and a byte in the row of each.
struct alignas(8) Column {
  std::uint16_t source;
  std::uint16_t destination;
  std::uint16_t from;
  std::uint16_t to;

  auto operator<=>(const Column&) const = default;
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
  /// For staged paths: the length of the job, and of a whole tile, along dimensions 0 and 1.
  std::uint32_t lengths[2];
  std::uint32_t steps[2];
  std::uint32_t first_column;
  std::uint32_t num_columns;
  Divisor extents[kDims - 1];  ///< In items; 2^31 for the outermost, and beyond.
  Identity fill;
};

/// A *tile* is what one thread block does: some consecutive items of one job. A strip is some
/// consecutive tiles, so that the table is a small fraction of their number.
struct alignas(16) Strip {
  std::uint32_t job;
  std::uint32_t first_view;  ///< The job's sources, then its destinations.
  std::uint32_t first_item;
  std::uint32_t num_items : 19;
  std::uint32_t tile_items : 13;
};
inline constexpr std::uint32_t kMostStripBits = 6;

/// Which tile of which strip a thread block takes. Each strip has 2^`strip_bits` blocks, of which
/// the last may find nothing to do, and 2^`braid_bits` neighbouring strips take turns.
struct Grid {
  std::uint32_t num_strips = 0;  ///< A multiple of those that take turns.
  std::uint32_t strip_bits = 0;
  std::uint32_t braid_bits = 0;

  std::uint32_t num_blocks() const { return num_strips << strip_bits; }
  SHARDMESH_INLINE std::uint32_t strip(std::uint32_t block) const {
    return block >> (strip_bits + braid_bits) << braid_bits | (block & ((1U << braid_bits) - 1));
  }
  SHARDMESH_INLINE std::uint32_t tile(std::uint32_t block) const {
    return block >> braid_bits & ((1U << strip_bits) - 1);
  }
};

struct Table {
  std::vector<Job> jobs;
  std::vector<View> views;
  std::vector<Column> columns;
  /// Strips that touch the same lines are side by side, so each line is fetched once.
  std::vector<Strip> strips;
  Grid grid;
  std::uint32_t shared_bytes = 0;
};

/// Only the alignment of `bases` matters.
Table make_table(std::vector<BoxOp> ops, std::span<void* const> bases);

}  // namespace shardmesh::box
// NOLINTEND(modernize-avoid-c-arrays)
