#pragma once

// How the GPU cuts tasks into tiles, each of which one group of threads does.

#include <cstdint>

#include "shardmesh/quantize/task.h"

namespace shardmesh::quantize {

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;
/// What one thread holds in its registers. It reads them as a few *chunks* of neighbours in a row.
inline constexpr int kValuesPerThread = 64;
inline constexpr int kEncodeChunk = 16;
inline constexpr int kDecodeChunk = 8;

/// Each is a kernel. All but the first need dense rows, and chunks at aligned addresses.
enum class Method : std::uint8_t {
  kAny,       ///< One value at a time.
  kLanes,     ///< Encodes blocks in one row, each by neighbouring lanes of a warp.
  kWarps,     ///< Encodes a block with each warp.
  kGroup,     ///< Encodes one block with all threads.
  kMeasured,  ///< Work::kEncodeMeasured.
  kMeasure,
  kDecode,
};

enum class Element : std::uint8_t { kBFloat16, kFloat16, kFloat32, kFloat32ViaBFloat16 };

/// Divides numbers below 2^31 by a multiplication.
struct Divisor {
  static Divisor of(std::int64_t divisor);

  SHARDMESH_INLINE std::uint32_t into(std::uint32_t number) const {
    return (static_cast<std::uint32_t>(std::uint64_t{number} * multiplier >> 32U) + number) >>
           shift;
  }

  std::uint32_t multiplier;
  std::uint32_t shift;
};

struct TiledTask {
  Task task;
  Method method;
  Element element;
  std::uint32_t chunk_bits;  ///< A tile's rows are dealt to threads as 2^chunk_bits chunks each.
  std::int64_t tile_rows;
  std::int64_t tile_columns;
  std::int64_t tiles_across;
  Divisor by_block_rows;
  Divisor by_block_columns;

  /// The groups of threads that it takes.
  std::int64_t num_groups() const;
};

/// Chooses the quickest method that the task's shape and addresses allow.
TiledTask tile(const Task& task, const Port* ports);

/// What a kernel gets: tasks of one method and element, in GPU memory.
struct Launch {
  const TiledTask* tasks;
  const std::uint32_t* ends;  ///< The number of groups up to the end of each task.
  std::uint32_t num_tasks;
  const Port* ports;
};

/// For `cudaLaunchKernel`.
const void* kernel_for(Method method, Element element);

}  // namespace shardmesh::quantize
