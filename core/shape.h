#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/core/dtype.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// One integer per dimension: a shape, strides or an index.
using Dims = std::vector<std::int64_t>;

/// The half-open range of indices [start, stop).
struct Range {
  std::int64_t start = 0;
  std::int64_t stop = 0;

  std::int64_t size() const { return stop - start; }
  bool empty() const { return stop <= start; }
  bool operator==(const Range&) const = default;
};

/// The indices in both; may be `empty()`.
constexpr Range intersect(Range a, Range b) {
  return {a.start > b.start ? a.start : b.start, a.stop < b.stop ? a.stop : b.stop};
}

/// For a >= 0 and b > 0; does not overflow.
constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) {
  return a / b + (a % b != 0 ? 1 : 0);
}
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

/// floor(a * b / c) for non-negative values whose product may pass 64 bits.
constexpr std::int64_t scale(std::int64_t a, std::int64_t b, std::int64_t c) {
  std::int64_t product = 0;
  if (!__builtin_mul_overflow(a, b, &product)) return product / c;
  return static_cast<std::int64_t>(__extension__ static_cast<__int128>(a) * b / c);
}

/// Throws InvalidArgument for a negative size, or a rank or byte count past the limits.
void check_shape(std::string_view operation, const Dims& shape, DType dtype);

/// A dimension of `shape`, where negative ones count from the end. Throws InvalidArgument.
std::int64_t resolve_dim(std::string_view operation, const Dims& shape, std::int64_t dim);

/// The number of elements of a checked shape.
std::int64_t num_elements(const Dims& shape);

/// Row-major strides, in elements.
Dims dense_strides(const Dims& shape);

/// As Python prints a tuple: "(2, 3)", "(2,)" or "()".
std::string to_string(const Dims& dims);

}  // namespace shardmesh
#pragma GCC visibility pop
