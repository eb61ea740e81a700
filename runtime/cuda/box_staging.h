#pragma once

// The box kernel's staged paths. Global memory sees only aligned vectors, in long runs; whatever is
// irregular about a tile is put right in shared memory.

#include "shardmesh/runtime/cuda/box_rows.h"

// NOLINTBEGIN(modernize-avoid-c-arrays, modernize-loop-convert): these arrays are registers.
namespace shardmesh::box {

/// Where a block's tile lies in its job.
struct Place {
  const Work& work;
  std::uint32_t index[kDims];

  SHARDMESH_INLINE explicit Place(const Work& tile) : work(tile), index{tile.first_item} {
    SHARDMESH_UNROLL
    for (std::uint32_t d = 0; d + 1 < kDims; ++d) {
      index[d + 1] = work.job.extents[d].divide(index[d]);
      index[d] -= index[d + 1] * work.job.extents[d].value;
    }
  }

  /// Along dimension 0 or 1.
  SHARDMESH_INLINE std::uint32_t length(std::uint32_t dim) const {
    const std::uint32_t left = work.job.lengths[dim] - index[dim] * work.job.steps[dim];
    return left < work.job.steps[dim] ? left : work.job.steps[dim];
  }

  SHARDMESH_INLINE Rows rows(const View& view, std::uint32_t count, std::uint32_t width) const {
    const auto strides = load<Vector>(reinterpret_cast<const char*>(view.strides));
    const auto image = load<Image>(reinterpret_cast<const char*>(&view.image));
    std::uint32_t corner = 0;
    SHARDMESH_UNROLL
    for (std::uint32_t d = 0; d < kDims; ++d) corner += index[d] * strides.lanes[d];
    char* const first = work.start(view) + static_cast<std::int32_t>(corner);
    return {first, image.global_pitch, image.start + misalignment(first), image.pitch, count,
            width};
  }
};

/// The bytes of one element of a cast.
SHARDMESH_INLINE std::uint32_t float_bytes(DType dtype) {
  std::uint32_t bytes = 0;
  visit_float(dtype, [&](auto type) { bytes = sizeof(type); });
  return bytes;
}

/// Two images for each block leave too few bytes in flight to fill an H200's bus. So while a block
/// waits for its own source, it has the cache fetch that of a later block.
SHARDMESH_INLINE void prefetch_later_turn([[maybe_unused]] const Launch& launch,
                                          [[maybe_unused]] std::uint32_t thread) {
#if __CUDA_ARCH__ >= 900
  const Work work = work_of(launch, blockIdx.x + launch.blocks_ahead);
  if (work.first_item >= work.end_item || work.job.path != Path::kTransposed) return;
  const Place place(work);
  const std::uint32_t element = small_quotient(work.source(0).image.width, work.job.steps[1]);
  const Rows rows = place.rows(work.source(0), place.length(0), place.length(1) * element);
  // The lanes of a warp take turns at this, so the rows go to the warps first.
  constexpr std::uint32_t kWarps = kThreads / 32;
  SHARDMESH_NO_UNROLL
  for (std::uint32_t row = thread % 32 * kWarps + thread / 32; row < rows.count; row += kThreads) {
    const char* const start = rows.first + static_cast<std::int32_t>(row * rows.global_pitch);
    const std::uint32_t skew = misalignment(start);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start - skew),
                 "r"((skew + rows.width + 15) & ~15U));
  }
#endif
}

/// Evenly spaced places in shared memory.
struct Line {
  std::uint32_t at;
  std::uint32_t step;
};

/// Copies `count` units within shared memory, a few at a time so that their loads overlap.
template <class T>
SHARDMESH_INLINE void copy_line(char* shared, Line to, Line from, std::uint32_t count) {
  constexpr std::uint32_t kBatch = sizeof(T) == 16 ? 2 : 4;
  SHARDMESH_NO_UNROLL
  for (; count >= kBatch; count -= kBatch) {
    T values[kBatch];
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kBatch; ++k, from.at += from.step)
      values[k] = load_shared<T>(shared + from.at);
    SHARDMESH_UNROLL
    for (std::uint32_t k = 0; k < kBatch; ++k, to.at += to.step)
      store_shared(shared + to.at, values[k]);
  }
  SHARDMESH_NO_UNROLL
  for (; count > 0; --count, from.at += from.step, to.at += to.step)
    store_shared(shared + to.at, load_shared<T>(shared + from.at));
}

/// Likewise, casting. Every cast may pass through float: it is the narrower of the two types, or
/// exact, or on the way to a small float, which is how PyTorch rounds too.
SHARDMESH_INLINE void cast_line(const Job& job, char* shared, Line to, Line from,
                                std::uint32_t count) {
  constexpr std::uint32_t kBatch = 8;
  SHARDMESH_NO_UNROLL
  for (std::uint32_t done = 0; done < count; done += kBatch) {
    float values[kBatch] = {};
    visit_float(job.from, [&](auto type) {
      SHARDMESH_UNROLL
      for (std::uint32_t k = 0; k < kBatch; ++k, from.at += from.step) {
        if (done + k < count)
          values[k] = static_cast<float>(widen(load_shared<decltype(type)>(shared + from.at)));
      }
    });
    visit_float(job.to, [&](auto type) {
      SHARDMESH_UNROLL
      for (std::uint32_t k = 0; k < kBatch; ++k, to.at += to.step) {
        if (done + k < count) store_shared(shared + to.at, narrow<decltype(type)>(values[k]));
      }
    });
  }
}

/// Fetches the only source of a job, and waits for the whole block.
template <class Block>
SHARDMESH_INLINE void fetch_all(Block block, const Work& work, const Rows& source, char* shared) {
  block.each([&](std::uint32_t thread) {
    Rows(source).fetch({thread, kBlockBits}, shared);
    if (work.job.path == Path::kTransposed) prefetch_later_turn(work.launch, thread);
    await_fetches();
  });
  block.sync();
}

/// Writes one image to every destination.
template <class Block>
SHARDMESH_INLINE void flush_all(Block block, const Place& place, const Rows& image,
                                const char* shared) {
  block.each([&](std::uint32_t thread) {
    for_each_team(thread, place.work.job.num_destinations, [&](std::uint32_t d, Team team) {
      Rows rows = place.rows(place.work.destination(d), image.count, image.width);
      rows.image = image.image;
      rows.flush(team, shared);
    });
  });
}

template <class Block>
SHARDMESH_INLINE void move_shifted(Block block, const Work& work, char* shared) {
  const Place place(work);
  const Rows source = place.rows(work.source(0), place.length(1), place.length(0));
  fetch_all(block, work, source, shared);
  flush_all(block, place, source, shared);
}

/// Fills the destinations' image from the source's, whose rows run along or across its own. Its
/// elements take `read` and `written` bytes, and `move_line` moves a line of them.
template <class Block, class MoveLine>
SHARDMESH_INLINE void move_elements(Block block, const Work& work, char* shared, bool turns,
                                    std::uint32_t read, std::uint32_t written, MoveLine move_line) {
  const Place place(work);
  const std::uint32_t across = place.length(0);
  const std::uint32_t down = place.length(1);
  const Rows source =
      place.rows(work.source(0), turns ? across : down, (turns ? down : across) * read);
  const Rows image = place.rows(work.destination(0), down, across * written);
  fetch_all(block, work, source, shared);
  block.each([&](std::uint32_t thread) {
    // In a turn, a warp takes 8 rows of the source and 4 of the image, which lie in different
    // banks.
    const std::uint32_t bits = turns ? 3 : down < kThreads / 32 ? 7 : 5;
    const std::uint32_t i = thread & ((1U << bits) - 1);
    const std::uint32_t along = turns ? source.pitch : read;
    SHARDMESH_NO_UNROLL
    for (std::uint32_t j = thread >> bits; j < down; j += kThreads >> bits) {
      move_line(Line{image.image + j * image.pitch + i * written, written << bits},
                Line{source.image + j * (turns ? read : source.pitch) + i * along, along << bits},
                (across + (1U << bits) - 1 - i) >> bits);
    }
  });
  block.sync();
  flush_all(block, place, image, shared);
}

/// `move_line` moves one column of some rows.
template <class Block, class MoveLine>
SHARDMESH_INLINE void move_woven(Block block, const Work& work, char* shared, MoveLine move_line) {
  const Place place(work);
  const std::uint32_t count = place.length(0);
  const auto rows = [&](const View& view) { return place.rows(view, count, view.image.width); };
  const auto spot = [&](std::uint32_t view) {
    return load_shared<Spot>(shared + view * sizeof(Spot));
  };
  block.each([&](std::uint32_t thread) {
    for_each_team(thread, work.job.num_sources,
                  [&](std::uint32_t s, Team team) { rows(work.source(s)).fetch(team, shared); });
    if (thread < work.job.num_sources + work.job.num_destinations) {
      const Rows own = rows(work.views[thread]);
      store_shared(shared + thread * sizeof(Spot), Spot{static_cast<std::uint16_t>(own.image),
                                                        static_cast<std::uint16_t>(own.pitch)});
    }
    await_fetches();
  });
  block.sync();
  // A thread keeps to one column while it goes down the rows; narrow tables share each column out.
  block.each([&](std::uint32_t thread) {
    const std::uint32_t width = work.job.num_columns;
    const std::uint32_t sharers = width < kThreads ? small_quotient(kThreads, width) : 1;
    const std::uint32_t row = small_quotient(thread, width);
    if (row >= sharers) return;
    const std::uint32_t turns = small_quotient(count + sharers - 1 - row, sharers);
    const auto* const columns =
        reinterpret_cast<const char*>(work.launch.columns + work.job.first_column);
    // The table may not be in the L1 cache, so a few columns are read at once.
    constexpr std::uint32_t kAhead = 4;
    const auto read = [&](std::uint32_t c) {
      return load<Unit<sizeof(Column)>>(columns + c * sizeof(Column), c < width);
    };
    std::uint32_t c = thread - row * width;
    SHARDMESH_NO_UNROLL
    while (c < width) {
      Unit<sizeof(Column)> batch[kAhead];
      SHARDMESH_UNROLL
      for (std::uint32_t k = 0; k < kAhead; ++k) batch[k] = read(c + k * kThreads);
      SHARDMESH_UNROLL
      for (std::uint32_t k = 0; k < kAhead; ++k, c += kThreads) {
        if (c >= width) return;
        const auto column = bits_as<Column>(batch[k]);
        const Spot from = spot(column.source);
        const Spot to = spot(column.destination);
        move_line(Line{to.image + column.to + row * to.pitch, sharers * to.pitch},
                  Line{from.image + column.from + row * from.pitch, sharers * from.pitch}, turns);
      }
    }
  });
  block.sync();
  block.each([&](std::uint32_t thread) {
    for_each_team(thread, work.job.num_destinations, [&](std::uint32_t d, Team team) {
      Rows destination = rows(work.destination(d));
      destination.image = spot(work.destination(d).original).image;
      destination.flush(team, shared);
    });
  });
}

/// Copies a woven or a transposed tile in units of `T`.
template <class T, class Block>
SHARDMESH_INLINE void move_rearranged(Block block, const Work& work, char* shared) {
  const auto copy = [&](Line to, Line from, std::uint32_t count) {
    copy_line<T>(shared, to, from, count);
  };
  if (work.job.path == Path::kWoven) return move_woven(block, work, shared, copy);
  if constexpr (sizeof(T) < 16)
    move_elements(block, work, shared, true, sizeof(T), sizeof(T), copy);
}

template <class Block>
SHARDMESH_INLINE void move_cast(Block block, const Work& work, char* shared) {
  const Job& job = work.job;
  const auto cast = [&](Line to, Line from, std::uint32_t count) {
    cast_line(job, shared, to, from, count);
  };
  if (job.path == Path::kWoven) return move_woven(block, work, shared, cast);
  move_elements(block, work, shared, job.path == Path::kTransposed, float_bytes(job.from),
                float_bytes(job.to), cast);
}

}  // namespace shardmesh::box
// NOLINTEND(modernize-avoid-c-arrays, modernize-loop-convert)
