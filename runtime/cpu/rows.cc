#include "shardmesh/runtime/cpu/rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "shardmesh/runtime/scalar.h"

namespace shardmesh {
namespace {

// Elements are read and written with memcpy, because NumPy arrays may be unaligned.

template <class T>
T read(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

/// Calls `visit(i, address)` for each element, with the stride a constant where it is dense, so
/// that the compiler can vectorise.
template <class T, class Visit>
void for_each_element(char* start, std::int64_t stride, std::int64_t count, Visit visit) {
  constexpr auto kSize = static_cast<std::int64_t>(sizeof(T));
  if (stride == kSize) {
    for (std::int64_t i = 0; i < count; ++i) visit(i, start + i * kSize);
  } else {
    for (std::int64_t i = 0; i < count; ++i) visit(i, start + i * stride);
  }
}

void copy_run(const Row& row) {
  const std::int64_t bytes = row.count * row.op.sources[0].strides.back();
  for (std::size_t d = 0; d < row.op.destinations.size(); ++d) {
    std::memcpy(row.destinations[d], row.sources[0], bytes);
  }
}

/// An ordinary store first reads the line that it writes, which is a third of a copy's traffic.
void stream_run(const Row& row) {
#ifdef __SSE2__
  constexpr std::int64_t kLine = 64;
  const std::int64_t bytes = row.count * row.op.sources[0].strides.back();
  const char* from = row.sources[0];
  // The processor's prefetcher needs a long run to get going, and cannot guess the next one.
  constexpr std::int64_t kLongRun = 32768;
  const Dims& strides = row.op.sources[0].strides;
  const std::int64_t ahead = strides.size() > 1 && bytes < kLongRun ? strides.end()[-2] : 0;
  for (std::size_t d = 0; d < row.op.destinations.size(); ++d) {
    char* to = row.destinations[d];
    const auto misalignment =
        static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(to) % kLine);
    std::int64_t at = std::min((kLine - misalignment) % kLine, bytes);
    std::memcpy(to, from, at);
    for (; at + kLine <= bytes; at += kLine) {
      __builtin_prefetch(from + at + ahead);
      for (std::int64_t i = at; i < at + kLine; i += 16) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
      }
    }
    std::memcpy(to + at, from + at, bytes - at);
  }
#else
  copy_run(row);
#endif
}

/// Also fills, from a source of stride 0.
template <std::size_t kSize>
void copy_elements(const Row& row) {
  Identity identity{};
  const bool fills = row.op.sources.empty();
  if (fills) identity = Identity::of(row.op.to, row.op.reduction, row.op.fill);
  const char* from = fills ? reinterpret_cast<const char*>(identity.bytes) : row.sources[0];
  const std::int64_t from_stride = fills ? 0 : row.op.sources[0].strides.back();
  for (std::size_t d = 0; d < row.op.destinations.size(); ++d) {
    char* to = row.destinations[d];
    const std::int64_t to_stride = row.op.destinations[d].strides.back();
    for (std::int64_t i = 0, count = row.count; i < count; ++i) {
      std::memcpy(to + i * to_stride, from + i * from_stride, kSize);
    }
  }
}

constexpr std::int64_t kBlock = 512;

/// Writes a block of results, which start at element `first` of the row, to every destination.
template <class To, class W>
void write_block(const Row& row, std::int64_t first, const W* values, std::int64_t count) {
  std::array<To, kBlock> narrowed;
  const To* results = narrowed.data();
  if constexpr (std::is_same_v<To, W>) {
    results = values;
  } else {
    for (std::int64_t i = 0; i < count; ++i) narrowed[i] = narrow<To>(values[i]);
  }
  for (std::size_t d = 0; d < row.op.destinations.size(); ++d) {
    const std::int64_t stride = row.op.destinations[d].strides.back();
    for_each_element<To>(row.destinations[d] + first * stride, stride, count,
                         [&](auto i, char* at) { std::memcpy(at, &results[i], sizeof(To)); });
  }
}

template <class From>
void compute(const Row& row) {
  const BoxOp& op = row.op;
  std::array<Wide<From>, kBlock> values;
  for (std::int64_t first = 0; first < row.count; first += kBlock) {
    const std::int64_t count = std::min(kBlock, row.count - first);
    const auto read_source = [&](std::size_t s, auto take) {
      const std::int64_t stride = op.sources[s].strides.back();
      for_each_element<From>(row.sources[s] + first * stride, stride, count,
                             [&](auto i, char* at) { take(values[i], widen(read<From>(at))); });
    };
    read_source(0, [](auto& value, auto operand) { value = operand; });
    visit_reduction(op.reduction, [&](auto step) {
      for (std::size_t s = 1; s < op.sources.size(); ++s) {
        read_source(s, [](auto& value, auto operand) {
          value = combine<decltype(step)::value>(value, operand);
        });
      }
    });
    if (op.reduction == Reduction::kAvg && op.sources.size() > 1) {
      const auto operands = static_cast<std::uint32_t>(op.sources.size());
      for (std::int64_t i = 0; i < count; ++i) values[i] = average(values[i], operands);
    }
    if constexpr (kIsFloat<From>) {
      visit_float(op.to,
                  [&](auto to) { write_block<decltype(to)>(row, first, values.data(), count); });
    } else {
      write_block<From>(row, first, values.data(), count);
    }
  }
}

/// Gives the bits that `compute` does, for a sum of dense rows into one. Its last loop reads and
/// writes at once, which keeps more of the memory bus busy than doing each in turn.
template <class T>
void add_rows(const Row& row) {
  const std::size_t last = row.op.sources.size() - 1;
  const auto add = [](char* to, const char* a, const char* b, std::int64_t count) {
    for (std::int64_t at = 0; at < count * std::int64_t{sizeof(T)}; at += sizeof(T)) {
      const T sum = read<T>(a + at) + read<T>(b + at);
      std::memcpy(to + at, &sum, sizeof(T));
    }
  };
  std::array<char, kBlock * sizeof(T)> totals;
  for (std::int64_t first = 0; first < row.count; first += kBlock) {
    const std::int64_t offset = first * std::int64_t{sizeof(T)};
    for (std::size_t s = 1; s <= last; ++s) {
      add(s == last ? row.destinations[0] + offset : totals.data(),
          s == 1 ? row.sources[0] + offset : totals.data(), row.sources[s] + offset,
          std::min(kBlock, row.count - first));
    }
  }
}

}  // namespace

RowFunction choose_row_function(const BoxOp& op, bool bypass_cache) {
  constexpr std::int64_t kShortestStreamedRun = 512;
  const std::int64_t size = size_of(op.to);
  if (op.is_plain_copy() && op.has_dense_rows()) {
    return bypass_cache && op.extent.back() * size >= kShortestStreamedRun ? stream_run : copy_run;
  }
  if (op.sources.size() > 1 && op.destinations.size() == 1 && op.reduction == Reduction::kSum &&
      op.from == op.to && op.has_dense_rows()) {
    if (op.to == DType::kFloat32) return add_rows<float>;
    if (op.to == DType::kFloat64) return add_rows<double>;
  }
  RowFunction function = nullptr;
  const bool moves_bytes = op.is_plain_copy() || op.sources.empty();
  visit_dtype(op.from, [&](auto from) {
    function = moves_bytes ? copy_elements<sizeof(from)> : compute<decltype(from)>;
  });
  return function;
}

void finish_rows() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace shardmesh
