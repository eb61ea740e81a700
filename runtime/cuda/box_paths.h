#pragma once

// The box kernel's paths. Each first issues several independent loads per thread, since the bytes
// in flight are what fills the memory bus.

#include "shardmesh/runtime/cuda/box_work.h"

// NOLINTBEGIN(modernize-avoid-c-arrays, modernize-loop-convert): these arrays are registers.
namespace shardmesh::box {

template <std::uint32_t kBytes, class Block>
SHARDMESH_INLINE void move_units(Block block, const Work& work) {
  constexpr std::uint32_t kBatch = kBytes == 16 ? 4 : 8;
  work.for_each_batch<kBatch>(block, [&](std::uint32_t item) {
    Unit<kBytes> values[kBatch];
    if (work.job.num_sources > 0) {
      work.read(work.source(0), item, values);
    } else {
      SHARDMESH_UNROLL
      for (std::uint32_t k = 0; k < kBatch; ++k) {
        values[k] = load<Unit<kBytes>>(reinterpret_cast<const char*>(work.job.fill.bytes));
      }
    }
    work.write(item, values);
  });
}

template <class Block>
SHARDMESH_INLINE void move_woven(Block block, const Work& work, Strands& strands) {
  constexpr std::uint32_t kBatch = 4;
  const std::uint32_t count = work.job.num_sources;
  block.each([&](std::uint32_t thread) {
    if (thread < 2 * count) strands.starts[thread] = work.start(work.views[thread]);
  });
  block.sync();
  work.for_each_batch<kBatch>(block, [&](std::uint32_t item) {
    const auto strand = [&](std::uint32_t k) { return work.index(item + k * kThreads, 1); };
    std::int32_t at[kBatch];
    Vector values[kBatch];
    work.locate(work.source(0), item, at);
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kBatch; ++k) {
      values[k] = work.has(item, k) ? load<Vector>(strands.starts[strand(k)] + at[k]) : Vector{};
    }
    work.locate(work.destination(0), item, at);
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kBatch; ++k) {
      if (work.has(item, k)) store(strands.starts[count + strand(k)] + at[k], values[k]);
    }
  });
}

/// Bytes `shift` to `shift + 15` of two vectors laid end to end.
SHARDMESH_INLINE Vector shift_bytes(Vector low, Vector high, std::uint32_t shift) {
  std::uint32_t words[8];
  SHARDMESH_UNROLL
  for (std::uint32_t i = 0; i < 4; ++i) {
    words[i] = low.lanes[i];
    words[i + 4] = high.lanes[i];
  }
  SHARDMESH_UNROLL
  for (std::uint32_t i = 0; i < 6; ++i) words[i] = (shift & 8U) != 0 ? words[i + 2] : words[i];
  SHARDMESH_UNROLL
  for (std::uint32_t i = 0; i < 5; ++i) words[i] = (shift & 4U) != 0 ? words[i + 1] : words[i];
  Vector result;
  SHARDMESH_UNROLL
  for (std::uint32_t i = 0; i < 4; ++i) {
    const std::uint64_t pair = std::uint64_t{words[i + 1]} << 32U | words[i];
    result.lanes[i] = static_cast<std::uint32_t>(pair >> (shift % 4 * 8));
  }
  return result;
}

/// Stores the bytes of `value` that have a bit in `mask`, in units of `T`.
template <class T>
SHARDMESH_INLINE void store_some(char* at, Vector value, std::uint32_t mask) {
  SHARDMESH_UNROLL
  for (std::uint32_t byte = 0; byte < 16; byte += sizeof(T)) {
    if ((mask >> byte & 1U) != 0) {
      store(at + byte, static_cast<T>(value.lanes[byte / 4] >> (byte % 4 * 8)));
    }
  }
}

SHARDMESH_INLINE std::uint32_t misalignment(const char* at) {
  return static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(at) % 16);
}

// Only vectors that hold a wanted byte are loaded, so no access leaves the source's pages.
template <class Block>
SHARDMESH_INLINE void move_shifted(Block block, const Work& work) {
  constexpr std::uint32_t kBatch = 4;
  work.for_each_batch<kBatch>(block, [&](std::uint32_t item) {
    std::int32_t at[kBatch];
    char* first = work.start(work.destination(0));
    std::uint32_t state[kBatch];  // A bit for each byte within the row; from bit 16, a shift.
    work.locate(work.destination(0), item, at);
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kBatch; ++k) {
      const std::uint32_t lead = misalignment(first + at[k]);
      const std::uint32_t slot = work.index(item + k * kThreads, 0);
      const auto left = static_cast<std::int32_t>(work.job.lengths[0] + lead - slot * 16);
      std::uint32_t mask = left >= 16 ? 0xffffU : left > 0 ? (1U << left) - 1 : 0;
      if (slot == 0) mask = mask >> lead << lead;
      state[k] = (work.has(item, k) ? mask : 0) | lead << 16U;
    }
    Vector low[kBatch];
    Vector high[kBatch];
    first = work.start(work.source(0));
    work.locate(work.source(0), item, at);
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kBatch; ++k) {
      const char* from = first + at[k] - (state[k] >> 16U);
      const std::uint32_t shift = misalignment(from);
      const std::uint32_t mask = state[k] & 0xffffU;
      low[k] = (mask << shift & 0xffffU) != 0 ? load<Vector>(from - shift) : Vector{};
      high[k] = mask << shift >> 16U != 0 ? load<Vector>(from - shift + 16) : Vector{};
      state[k] = mask | shift << 16U;
    }
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kBatch; ++k)
      low[k] = shift_bytes(low[k], high[k], state[k] >> 16U);
    SHARDMESH_NO_UNROLL
    for (std::uint32_t d = 0; d < work.job.num_destinations; ++d) {
      first = work.start(work.destination(d));
      work.locate(work.destination(d), item, at);
      SHARDMESH_UNROLL
      for (std::uint32_t k = 0; k < kBatch; ++k) {
        char* to = first + at[k] - misalignment(first + at[k]);
        const std::uint32_t mask = state[k] & 0xffffU;
        if (mask == 0xffffU) {
          store(to, low[k]);
        } else if (work.job.unit == 1) {
          store_some<std::uint8_t>(to, low[k], mask);
        } else {
          store_some<std::uint16_t>(to, low[k], mask);
        }
      }
    }
  });
}

// The source is dense along dimension 1 and the first destination along dimension 0.
template <std::uint32_t kBytes, class Block>
SHARDMESH_INLINE void move_transposed(Block block, const Work& work, Shared& shared) {
  using T = Unit<kBytes>;
  constexpr std::uint32_t kSide = square_side(kBytes);
  constexpr std::uint32_t kPitch = kSide + (kBytes < 4 ? 4 / kBytes : 1);
  constexpr std::uint32_t kRowsAtOnce = kThreads / kSide;
  constexpr std::uint32_t kBatch = kSide / kRowsAtOnce;
  T* const square = reinterpret_cast<T*>(shared.square);
  const std::uint32_t item = work.first_item;
  const std::uint32_t left[2] = {work.job.lengths[0] - work.index(item, 0) * kSide,
                                 work.job.lengths[1] - work.index(item, 1) * kSide};
  // Calls `visit(k, address)` for a thread's elements, with the lanes of a warp along `across`.
  const auto walk = [&](const View& view, std::uint32_t thread, std::uint32_t across, auto visit) {
    std::int32_t corner[1];
    work.locate(view, item, corner);
    const std::int64_t down = view.strides[1 - across] / std::int32_t{kSide};
    const std::int64_t along = view.strides[across] / std::int32_t{kSide};
    char* at = work.start(view) + corner[0] + along * (thread % kSide) + down * (thread / kSide);
    const std::uint32_t rows = thread % kSide < left[across] ? left[1 - across] : 0;
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kBatch; ++k, at += down * kRowsAtOnce) {
      if (thread / kSide + k * kRowsAtOnce < rows) visit(k, at);
    }
  };
  block.each([&](std::uint32_t thread) {
    T values[kBatch] = {};
    walk(work.source(0), thread, 1, [&](std::uint32_t k, char* at) { values[k] = load<T>(at); });
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kBatch; ++k) {
      square[(thread / kSide + k * kRowsAtOnce) * kPitch + thread % kSide] = values[k];
    }
  });
  block.sync();
  block.each([&](std::uint32_t thread) {
    SHARDMESH_NO_UNROLL
    for (std::uint32_t d = 0; d < work.job.num_destinations; ++d) {
      walk(work.destination(d), thread, 0, [&](std::uint32_t k, char* at) {
        store(at, square[thread % kSide * kPitch + thread / kSide + k * kRowsAtOnce]);
      });
    }
  });
}

/// Calls `visit(k, lane)` for each lane of a thread's items.
template <std::uint32_t N, std::uint32_t kLanes, class Visit>
SHARDMESH_INLINE void for_each_lane(Visit visit) {
  SHARDMESH_UNROLL
  for (std::uint32_t k = 0; k < N; ++k) {
    SHARDMESH_UNROLL
    for (std::uint32_t lane = 0; lane < kLanes; ++lane) visit(k, lane);
  }
}

template <class From, std::uint32_t kLanes, bool kCasts, class Block>
SHARDMESH_INLINE void compute(Block block, const Work& work) {
  // As many items as fit in about 16 registers.
  constexpr std::uint32_t kWords = kLanes * ((sizeof(Wide<From>) + 3) / 4);
  constexpr std::uint32_t kBatch = kWords >= 16 ? 1 : kWords == 1 ? 8 : kWords == 8 ? 2 : 4;
  const Job& job = work.job;
  work.for_each_batch<kBatch>(block, [&](std::uint32_t item) {
    Pack<From, kLanes> in[kBatch];
    Wide<From> values[kBatch][kLanes];
    if (job.num_sources > 0) {
      work.read(work.source(0), item, in);
    } else if constexpr (kLanes == 1) {
      for_each_lane<kBatch, 1>([&](auto k, auto /*lane*/) {
        in[k] = load<Pack<From, 1>>(reinterpret_cast<const char*>(job.fill.bytes));
      });
    }
    for_each_lane<kBatch, kLanes>([&](auto k, auto l) { values[k][l] = widen(in[k].lanes[l]); });
    SHARDMESH_NO_UNROLL
    for (std::uint32_t s = 1; s < job.num_sources; ++s) {
      work.read(work.source(s), item, in);
      visit_reduction(job.reduction, [&](auto step) {
        for_each_lane<kBatch, kLanes>([&](auto k, auto l) {
          values[k][l] = combine<decltype(step)::value>(values[k][l], widen(in[k].lanes[l]));
        });
      });
    }
    if (job.reduction == Reduction::kAvg && job.num_sources > 1) {
      for_each_lane<kBatch, kLanes>(
          [&](auto k, auto l) { values[k][l] = average(values[k][l], job.num_sources); });
    }
    const auto write = [&](auto to) {
      using To = decltype(to);
      Pack<To, kLanes> out[kBatch];
      for_each_lane<kBatch, kLanes>(
          [&](auto k, auto l) { out[k].lanes[l] = narrow<To>(values[k][l]); });
      work.write(item, out);
    };
    if constexpr (kCasts) {
      visit_float(job.to, write);
    } else {
      write(From{});
    }
  });
}

template <class Block>
SHARDMESH_INLINE void compute_any(Block block, const Work& work) {
  visit_dtype(work.job.from, [&](auto from) {
    using From = decltype(from);
    if (work.job.unit == 1) return compute<From, 1, kIsFloat<From>>(block, work);
    if constexpr (kIsFloat<From>) {
      if (work.job.from != work.job.to) return compute<From, kCastLanes, true>(block, work);
    }
    if constexpr (sizeof(From) < 16) compute<From, 16 / sizeof(From), false>(block, work);
  });
}

SHARDMESH_INLINE Work work_of(const Launch& launch, std::uint32_t tile_index) {
  const auto tile = load<Tile>(reinterpret_cast<const char*>(launch.tiles + tile_index));
  return {launch, launch.jobs[tile.job], launch.views + tile.first_view, tile.first_item,
          tile.first_item + tile.num_items};
}

/// For a table that has `only_vectors`.
template <class Block>
SHARDMESH_INLINE void run_vectors(Block block, const Work& work, Strands& strands) {
  if (work.job.path == Path::kWoven) return move_woven(block, work, strands);
  move_units<16>(block, work);
}

template <class Block>
SHARDMESH_INLINE void run_any(Block block, const Work& work, Shared& shared) {
  const Path path = work.job.path;
  if (path == Path::kShifted) return move_shifted(block, work);
  if (path == Path::kCompute) return compute_any(block, work);
  const auto sized = [&](auto unit) {
    if (path == Path::kTransposed) return move_transposed<sizeof(unit)>(block, work, shared);
    move_units<sizeof(unit)>(block, work);
  };
  // clang-format off
  switch (work.job.unit) {
    case 1: return sized(Unit<1>{});
    case 2: return sized(Unit<2>{});
    case 4: return sized(Unit<4>{});
    case 8: return sized(Unit<8>{});
    default: return run_vectors(block, work, shared.strands);
  }
  // clang-format on
}

}  // namespace shardmesh::box
// NOLINTEND(modernize-avoid-c-arrays, modernize-loop-convert)
