#pragma once

// How a thread block of the box kernel finds, reads and writes its items. A `Block` gives
// `each(f)`, which calls `f(thread)` for its threads, and `sync()`, a barrier; so tests can run
// this very code on the CPU.

#include "shardmesh/runtime/cuda/box_table.h"

#ifdef __CUDA_ARCH__
#define SHARDMESH_UNROLL _Pragma("unroll")
#define SHARDMESH_NO_UNROLL _Pragma("unroll 1")
#else
#define SHARDMESH_UNROLL
#define SHARDMESH_NO_UNROLL
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays, modernize-loop-convert): these arrays are registers.
namespace shardmesh::box {

/// Up to this many base pointers travel as kernel parameters.
inline constexpr std::uint32_t kNearBases = 40;

/// The kernel's parameter.
struct Launch {
  Grid grid;
  const Strip* strips;
  const Job* jobs;
  const View* views;
  const Column* columns;
  char* const* far_bases;  ///< If set, in place of `near_bases`.
  char* near_bases[kNearBases];
  const std::uint32_t* guard;  ///< If it points to anything but 0, the kernel does nothing.
  /// How many blocks ahead the source of a transposed tile is prefetched.
  std::uint32_t blocks_ahead;
};

/// `N` elements that move in one access.
template <class T, std::uint32_t N>
struct alignas(N == 1               ? alignof(T)
               : N * sizeof(T) < 16 ? N * sizeof(T)
                                    : 16) Pack {
  T lanes[N];
};
using Vector = Pack<std::uint32_t, 4>;

template <std::uint32_t kBytes>
using Unit = std::conditional_t<
    kBytes == 1, std::uint8_t,
    std::conditional_t<kBytes == 2, std::uint16_t, Pack<std::uint32_t, (kBytes + 3) / 4>>>;

/// The type that the GPU loads and stores `kBytes` as. Going through it keeps the compiler from
/// splitting an access by lane.
#ifdef __CUDA_ARCH__
template <std::uint32_t kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, std::uint32_t, Unit<kBytes>>>>;
#else
template <std::uint32_t kBytes>
using Word = Unit<kBytes>;
#endif

/// From global memory; zeros unless `wanted`.
template <class T>
SHARDMESH_INLINE T load(const char* at, bool wanted = true) {
  using Access = Word<alignof(T)>;
  Pack<Access, sizeof(T) / sizeof(Access)> raw{};
  SHARDMESH_UNROLL
  for (std::uint32_t i = 0; i < sizeof(T) / sizeof(Access); ++i) {
    const char* part = at + i * sizeof(Access);
    if (!wanted) continue;
#ifdef __CUDA_ARCH__
    raw.lanes[i] = __ldg(reinterpret_cast<const Access*>(part));
#else
    if (reinterpret_cast<std::uintptr_t>(part) % sizeof(Access) != 0) __builtin_trap();
    std::memcpy(&raw.lanes[i], part, sizeof(Access));
#endif
  }
  return bits_as<T>(raw);
}

template <class T>
SHARDMESH_INLINE void store(char* at, T value) {
  using Access = Word<alignof(T)>;
  const auto raw = bits_as<Pack<Access, sizeof(T) / sizeof(Access)>>(value);
  SHARDMESH_UNROLL
  for (std::uint32_t i = 0; i < sizeof(T) / sizeof(Access); ++i) {
    char* part = at + i * sizeof(Access);
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(part));
    *reinterpret_cast<Access*>(part) = raw.lanes[i];
#else
    if (reinterpret_cast<std::uintptr_t>(part) % sizeof(Access) != 0) __builtin_trap();
    std::memcpy(part, &raw.lanes[i], sizeof(Access));
#endif
  }
}

/// A block's tile, and how to find its items.
struct Work {
  const Launch& launch;
  const Job& job;
  const View* views;
  std::uint32_t first_item;
  std::uint32_t end_item;

  SHARDMESH_INLINE const View& source(std::uint32_t s) const { return views[s]; }
  SHARDMESH_INLINE const View& destination(std::uint32_t d) const {
    return views[job.num_sources + d];
  }
  SHARDMESH_INLINE char* start(const View& view) const {
    char* const* far = launch.far_bases;
    return (far != nullptr ? far[view.base] : launch.near_bases[view.base]) + view.offset;
  }

  /// Whether item `k` of the thread whose first is `item` is in the tile.
  SHARDMESH_INLINE bool has(std::uint32_t item, std::uint32_t k) const {
    return item + k * kThreads < end_item;
  }

  /// The offsets, from the start of `view`, of a thread's `N` items.
  template <std::uint32_t N>
  SHARDMESH_INLINE void locate(const View& view, std::uint32_t item, std::int32_t (&at)[N]) const {
    // Unsigned, since the offsets of items past the tile may wrap.
    std::uint32_t rest[N];
    std::uint32_t sum[N];
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < N; ++k) {
      rest[k] = item + k * kThreads;
      sum[k] = 0;
    }
    const std::uint32_t outermost = job.rank - 1U;
    SHARDMESH_NO_UNROLL
    for (std::uint32_t d = 0; d < outermost; ++d) {
      const Divisor extent = job.extents[d];
      const auto stride = static_cast<std::uint32_t>(view.strides[d]);
      SHARDMESH_UNROLL
      for (std::uint32_t k = 0; k < N; ++k) {
        const std::uint32_t outer = extent.divide(rest[k]);
        sum[k] += stride * (rest[k] - outer * extent.value);
        rest[k] = outer;
      }
    }
    const auto stride = static_cast<std::uint32_t>(view.strides[outermost]);
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < N; ++k)
      at[k] = static_cast<std::int32_t>(sum[k] + stride * rest[k]);
  }

  template <class T, std::uint32_t N>
  SHARDMESH_INLINE void read(const View& view, std::uint32_t item, T (&values)[N]) const {
    const char* const first = start(view);
    std::int32_t at[N];
    locate(view, item, at);
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < N; ++k) values[k] = load<T>(first + at[k], has(item, k));
  }

  /// Writes to every destination.
  template <class T, std::uint32_t N>
  SHARDMESH_INLINE void write(std::uint32_t item, const T (&values)[N]) const {
    SHARDMESH_NO_UNROLL
    for (std::uint32_t d = 0; d < job.num_destinations; ++d) {
      char* const first = start(destination(d));
      std::int32_t at[N];
      locate(destination(d), item, at);
      SHARDMESH_UNROLL
      for (std::uint32_t k = 0; k < N; ++k) {
        if (has(item, k)) store(first + at[k], values[k]);
      }
    }
  }

  /// Calls `step(item)` for each batch of `N` items that a thread takes.
  template <std::uint32_t N, class Block, class Step>
  SHARDMESH_INLINE void for_each_batch(Block block, Step step) const {
    block.each([&](std::uint32_t thread) {
      SHARDMESH_NO_UNROLL
      for (std::uint32_t item = first_item + thread; item < end_item; item += N * kThreads) {
        step(item);
      }
    });
  }
};

SHARDMESH_INLINE Strip strip_of(const Launch& launch, std::uint32_t block) {
  const std::uint32_t index = launch.grid.strip(block);
  return load<Strip>(reinterpret_cast<const char*>(launch.strips + index),
                     index < launch.grid.num_strips);
}

SHARDMESH_INLINE Work work_of(const Launch& launch, std::uint32_t block) {
  const Strip strip = strip_of(launch, block);
  const std::uint32_t start = launch.grid.tile(block) * strip.tile_items;
  const std::uint32_t stop = start + strip.tile_items;
  return {launch, launch.jobs[strip.job], launch.views + strip.first_view, strip.first_item + start,
          strip.first_item + (stop < strip.num_items ? stop : strip.num_items)};
}

}  // namespace shardmesh::box
// NOLINTEND(modernize-avoid-c-arrays, modernize-loop-convert)
