#pragma once

// The box kernel's paths through registers, and the choice among all paths. Each first issues
// several independent loads per thread, since the bytes in flight are what fills the memory bus.

#include "shardmesh/runtime/cuda/box_staging.h"

// NOLINTBEGIN(modernize-avoid-c-arrays, modernize-loop-convert): these arrays are registers.
namespace shardmesh::box {

template <std::uint32_t kBytes, class Block>
SHARDMESH_INLINE void move_units(Block block, const Work& work) {
  constexpr std::uint32_t kBatch = kBytes == 16 ? kVectorsAtOnce : 8;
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
  constexpr std::uint32_t kBatch = kWords >= 16 ? 1 : kWords == 8 ? 2 : 4;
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
      if constexpr (sizeof(To) * kLanes <= 16) {
        Pack<To, kLanes> out[kBatch];
        for_each_lane<kBatch, kLanes>(
            [&](auto k, auto l) { out[k].lanes[l] = narrow<To>(values[k][l]); });
        work.write(item, out);
      }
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
    if constexpr (kIsFloat<From> && sizeof(From) * kCastLanes <= 16) {
      if (work.job.from != work.job.to) return compute<From, kCastLanes, true>(block, work);
    }
    if constexpr (sizeof(From) < 16) compute<From, 16 / sizeof(From), false>(block, work);
  });
}

/// Calls `visit` with a value of the type that stores `dtype`, one of those that kSummed takes.
template <class Visit>
SHARDMESH_INLINE void visit_summed(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  visit(float{});
}

template <class T>
SHARDMESH_INLINE float widen_lane(const Vector& vector, std::uint32_t lane) {
  if constexpr (std::is_same_v<T, BFloat16>) {  // The compiler takes three steps for an odd lane.
    const std::uint32_t pair = vector.lanes[lane / 2];
    return bits_as<float>(lane % 2 == 0 ? pair << 16U : pair & 0xffff0000U);
  } else {
    return widen(bits_as<Pack<T, sizeof(Vector) / sizeof(T)>>(vector).lanes[lane]);
  }
}

/// Gives the bits that `compute` does. That has registers for one source's loads at a time, too few
/// to fill the bus; here one set of offsets serves all sources, which leaves room for three.
template <class From, class Block>
SHARDMESH_INLINE void sum(Block block, const Work& work) {
  constexpr std::uint32_t kLanes = sizeof(Vector) / sizeof(From);
  constexpr std::uint32_t kBatch = 2;
  constexpr std::uint32_t kSources = kVectorsAtOnce / kBatch;
  const std::uint32_t count = work.job.num_sources;
  work.for_each_batch<kBatch>(block, [&](std::uint32_t item) {
    std::int32_t at[kBatch];
    work.locate(work.source(0), item, at);
    float sums[kBatch][kLanes];
    // Unlike 0, this changes nothing that it is added to.
    for_each_lane<kBatch, kLanes>([&](auto k, auto l) { sums[k][l] = -0.0F; });
    SHARDMESH_NO_UNROLL
    for (std::uint32_t first = 0; first < count; first += kSources) {
      Vector in[kSources][kBatch];
      SHARDMESH_UNROLL
      for (std::uint32_t s = 0; s < kSources; ++s) {
        const bool exists = first + s < count;
        const char* const start = work.start(work.source(exists ? first + s : count - 1));
        SHARDMESH_UNROLL
        for (std::uint32_t k = 0; k < kBatch; ++k) {
          in[s][k] = load<Vector>(start + at[k], exists && work.has(item, k));
        }
      }
      SHARDMESH_UNROLL
      for (std::uint32_t s = 0; s < kSources; ++s) {
        if (first + s >= count) break;
        for_each_lane<kBatch, kLanes>(
            [&](auto k, auto l) { sums[k][l] += widen_lane<From>(in[s][k], l); });
      }
    }
    if (work.job.reduction == Reduction::kAvg) {
      for_each_lane<kBatch, kLanes>(
          [&](auto k, auto l) { sums[k][l] = average(sums[k][l], count); });
    }
    visit_summed(work.job.to, [&](auto to) {
      using To = decltype(to);
      Pack<To, kLanes> out[kBatch];
      for_each_lane<kBatch, kLanes>(
          [&](auto k, auto l) { out[k].lanes[l] = narrow<To>(sums[k][l]); });
      work.write(item, out);
    });
  });
}

/// Gives the bits that `compute` does, with the registers of its running totals spent on loads.
template <class To, class Block>
SHARDMESH_INLINE void narrow_floats(Block block, const Work& work) {
  work.for_each_batch<kNarrowedAtOnce>(block, [&](std::uint32_t item) {
    Pack<float, kCastLanes> in[kNarrowedAtOnce];
    Pack<To, kCastLanes> out[kNarrowedAtOnce];
    work.read(work.source(0), item, in);
    for_each_lane<kNarrowedAtOnce, kCastLanes>(
        [&](auto k, auto l) { out[k].lanes[l] = narrow<To>(in[k].lanes[l]); });
    work.write(item, out);
  });
}

/// A thread keeps to one column while it goes down the rows. Its neighbours take the next few rows,
/// so a warp meets whole sectors both where the rows are joined and where they are wide.
template <class Block>
SHARDMESH_INLINE void move_woven_vectors(Block block, const Work& work) {
  const Place place(work);
  const std::uint32_t count = place.length(0);
  const std::uint32_t width = work.job.num_columns;
  const std::uint32_t step = small_quotient(kMostVectorColumns, width) * kWovenRowsAtOnce;
  block.each([&](std::uint32_t thread) {
    const std::uint32_t team = thread / kWovenRowsAtOnce;
    const std::uint32_t sharer = small_quotient(team, width);
    const std::uint32_t row = sharer * kWovenRowsAtOnce + thread % kWovenRowsAtOnce;
    if (row >= step) return;
    const auto column = load<Column>(reinterpret_cast<const char*>(
        work.launch.columns + work.job.first_column + (team - sharer * width)));
    const Rows from = place.rows(work.views[column.source], 0, 0);
    const Rows to = place.rows(work.views[column.destination], 0, 0);
    const auto at = [&](const Rows& rows, std::uint32_t byte, std::uint32_t k) {
      return rows.first + static_cast<std::int32_t>(byte + (row + k * step) * rows.global_pitch);
    };
    Vector values[kVectorsAtOnce];
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kVectorsAtOnce; ++k)
      values[k] = load<Vector>(at(from, column.from, k), row + k * step < count);
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kVectorsAtOnce; ++k) {
      if (row + k * step < count) store(at(to, column.to, k), values[k]);
    }
  });
}

template <class Block>
SHARDMESH_INLINE void run_tile(Block block, const Work& work, char* shared) {
  if (work.first_item >= work.end_item) return;
  const Path path = work.job.path;
  if (path == Path::kSummed) {
    return visit_summed(work.job.from, [&](auto from) { sum<decltype(from)>(block, work); });
  }
  if (path == Path::kNarrowed) {
    if (work.job.to == DType::kBFloat16) return narrow_floats<BFloat16>(block, work);
    return narrow_floats<Float16>(block, work);
  }
  if (path == Path::kWovenVectors) return move_woven_vectors(block, work);
  if (path == Path::kCompute) return compute_any(block, work);
  if (work.job.from != work.job.to) return move_cast(block, work, shared);
  if (path == Path::kShifted) return move_shifted(block, work, shared);
  const auto sized = [&](auto unit) {
    using T = decltype(unit);
    if (path == Path::kUnits) return move_units<sizeof(T)>(block, work);
    move_rearranged<T>(block, work, shared);
  };
  // clang-format off
  switch (work.job.unit) {
    case 1: return sized(Unit<1>{});
    case 2: return sized(Unit<2>{});
    case 4: return sized(Unit<4>{});
    case 8: return sized(Unit<8>{});
    default: return sized(Unit<16>{});
  }
  // clang-format on
}

}  // namespace shardmesh::box
// NOLINTEND(modernize-avoid-c-arrays, modernize-loop-convert)
