#pragma once

// How the threads of a block move rows, however misaligned, between global and shared memory.

#include "shardmesh/runtime/cuda/box_work.h"

// NOLINTBEGIN(modernize-avoid-c-arrays, modernize-loop-convert): these arrays are registers.
namespace shardmesh::box {

/// Starts copying an aligned vector to shared memory, past the registers and the L1 cache.
SHARDMESH_INLINE void fetch_vector(char* to, const char* from) {
#ifdef __CUDA_ARCH__
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
#else
  const auto value = load<Vector>(from);
  std::memcpy(to, &value, sizeof(value));
#endif
}

/// Waits for this thread's fetches.
SHARDMESH_INLINE void await_fetches() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

template <class T>
SHARDMESH_INLINE T load_shared(const char* at) {
#ifdef __CUDA_ARCH__
  return bits_as<T>(*reinterpret_cast<const Word<sizeof(T)>*>(at));
#else
  return load<T>(at);
#endif
}

template <class T>
SHARDMESH_INLINE void store_shared(char* at, T value) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Word<sizeof(T)>*>(at) = bits_as<Word<sizeof(T)>>(value);
#else
  store(at, value);
#endif
}

/// The sixteen bytes from `shift` bytes after an aligned place in shared memory.
SHARDMESH_INLINE Vector load_shifted(const char* at, std::uint32_t shift) {
  const auto low = load_shared<Vector>(at);
  const auto high = load_shared<Vector>(at + 16);
  // Named values, since the compiler would put an array that is chosen from in local memory.
  const auto pick = [&](std::uint32_t bit, std::uint32_t without, std::uint32_t with) {
    return (shift & bit) != 0 ? with : without;
  };
  const std::uint32_t a = pick(8, low.lanes[0], low.lanes[2]);
  const std::uint32_t b = pick(8, low.lanes[1], low.lanes[3]);
  const std::uint32_t c = pick(8, low.lanes[2], high.lanes[0]);
  const std::uint32_t d = pick(8, low.lanes[3], high.lanes[1]);
  const std::uint32_t e = pick(8, high.lanes[0], high.lanes[2]);
  const std::uint32_t f = pick(8, high.lanes[1], high.lanes[3]);
  const auto funnel = [&](std::uint32_t first, std::uint32_t second) {
#ifdef __CUDA_ARCH__
    return __funnelshift_r(first, second, shift * 8);
#else
    return static_cast<std::uint32_t>((std::uint64_t{second} << 32U | first) >> (shift % 4 * 8));
#endif
  };
  return {{funnel(pick(4, a, b), pick(4, b, c)), funnel(pick(4, b, c), pick(4, c, d)),
           funnel(pick(4, c, d), pick(4, d, e)), funnel(pick(4, d, e), pick(4, e, f))}};
}

SHARDMESH_INLINE std::uint32_t misalignment(const char* at, std::uint32_t unit = 16) {
  return static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(at)) % unit;
}

/// For numbers below 2^16, where it is exact, and far quicker than dividing integers.
SHARDMESH_INLINE std::uint32_t small_quotient(std::uint32_t n, std::uint32_t d) {
#ifdef __CUDA_ARCH__
  return __float2uint_rz(__fdividef(static_cast<float>(n) + 0.5F, static_cast<float>(d)));
#else
  return n / d;
#endif
}

/// The threads that share one operand, or one row; there are 2 to the power of `bits`.
struct Team {
  std::uint32_t member;
  std::uint32_t bits;

  SHARDMESH_INLINE static Team of(std::uint32_t thread, std::uint32_t bits) {
    return {thread & ((1U << bits) - 1), bits};
  }
};
inline constexpr std::uint32_t kBlockBits = 7;
static_assert(kThreads == 1U << kBlockBits);

/// Calls `visit(index, team)` for the operands, of `count`, that a thread helps with.
template <class Visit>
SHARDMESH_INLINE void for_each_team(std::uint32_t thread, std::uint32_t count, Visit visit) {
  const std::uint32_t bits = kBlockBits - (count > 2 ? 2 : count - 1);
  SHARDMESH_NO_UNROLL
  for (std::uint32_t index = thread >> bits; index < count; index += kThreads >> bits) {
    visit(index, Team::of(thread, bits));
  }
}

/// Evenly spaced vectors of one thread, in global and in shared memory.
struct Run {
  char* global;
  std::int32_t global_step;
  std::int32_t place;
  std::int32_t step;
  std::int32_t last;  ///< No place is past it.

  template <class Visit>
  SHARDMESH_INLINE void for_each(Visit visit) {
    SHARDMESH_NO_UNROLL
    for (; place <= last; place += step, global += global_step) visit(global, place);
  }
};

/// One operand's part of a tile, in global and in shared memory.
struct Rows {
  char* first;
  std::int32_t global_pitch;
  std::uint32_t image;  ///< The offset of the first row in shared memory.
  std::uint32_t pitch;
  std::uint32_t count;
  std::uint32_t width;

  /// Calls `visit(run)` for a thread's share of the aligned vectors that reach no more than `slack`
  /// bytes past either end of a row.
  template <class Visit>
  SHARDMESH_INLINE void for_each_run(Team team, std::int32_t slack, Visit visit) {
    if (width == pitch && global_pitch == static_cast<std::int32_t>(width)) {
      width *= count;
      count = 1;
    }
    // The threads that share a row.
    const std::uint32_t bits = count == 1    ? team.bits
                               : width > 384 ? 5
                               : width > 192 ? 4
                               : width > 64  ? 3
                                             : 2;
    const std::int32_t along = 16 << bits;
    const auto slot = static_cast<std::int32_t>(Team::of(team.member, bits).member * 16);
    const std::int32_t last = static_cast<std::int32_t>(width) - 16 + slack;
    const std::uint32_t rows_a_step = 1U << (team.bits - bits);
    std::uint32_t row = team.member >> bits;
    char* start = first + static_cast<std::int32_t>(row * global_pitch);
    auto place = static_cast<std::int32_t>(image + row * pitch);
    const auto global_down = static_cast<std::int32_t>(rows_a_step * global_pitch);
    const auto down = static_cast<std::int32_t>(rows_a_step * pitch);

    if (count > 1 && width <= 512 && (global_pitch | pitch) % 16 == 0) {  // Rows are all alike.
      const auto bottom = static_cast<std::int32_t>(image + (count - 1) * pitch);
      SHARDMESH_NO_UNROLL
      for (auto at = slot - static_cast<std::int32_t>(misalignment(first)); at <= last;
           at += along) {
        if (at >= -slack) visit(Run{start + at, global_down, place + at, down, bottom + at});
      }
      return;
    }
    const std::uint32_t grain = width > 2048 ? 128 : 16;  // In a long row, warps take whole lines.
    SHARDMESH_NO_UNROLL
    for (; row < count; row += rows_a_step, start += global_down, place += down) {
      std::int32_t at = slot - static_cast<std::int32_t>(misalignment(start, 128) & (grain - 1));
      if (at < -slack) at += along;
      visit(Run{start + at, along, place + at, along, place + last});
    }
  }

  // Only vectors that hold a byte of a row are read, so no access leaves the source's pages.
  SHARDMESH_INLINE void fetch(Team team, char* shared) {
    for_each_run(team, 15, [&](Run run) {
      run.for_each([&](const char* from, std::int32_t to) { fetch_vector(shared + to, from); });
    });
  }

  SHARDMESH_INLINE void flush(Team team, const char* shared) {
    for_each_run(team, 0, [&](Run run) {
      const std::int32_t shift = run.place & 15;
      if (shift == 0) {
        run.for_each(
            [&](char* to, std::int32_t from) { store(to, load_shared<Vector>(shared + from)); });
      } else {
        run.for_each([&](char* to, std::int32_t from) {
          store(to, load_shifted(shared + (from - shift), shift));
        });
      }
    });
    if ((misalignment(first) | width | (count > 1 ? global_pitch : 0)) % 16 == 0) return;
    // A warp stores both ragged ends of a row at once, a byte to a thread.
    const std::uint32_t byte = team.member % 16;
    const bool head = team.member % 32 < 16;
    const std::uint32_t at = head ? byte : width - 1 - byte;
    if (byte >= width) return;
    SHARDMESH_NO_UNROLL
    for (std::uint32_t row = team.member / 32; row < count; row += 1U << (team.bits - 5)) {
      char* const to = first + static_cast<std::int32_t>(row * global_pitch + at);
      // Whether the byte's vector reaches past that end of the row.
      if (head ? misalignment(to) > byte : 15 - misalignment(to) > byte) {
        store(to, load_shared<std::uint8_t>(shared + image + row * pitch + at));
      }
    }
  }
};

}  // namespace shardmesh::box
// NOLINTEND(modernize-avoid-c-arrays, modernize-loop-convert)
