#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace shardmesh {

enum class DType : std::uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat8E4M3FN,
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};
inline constexpr int kNumDTypes = static_cast<int>(DType::kComplex128) + 1;

/// How the components along a mesh axis combine into the tensor's value.
enum class Reduction : std::uint8_t { kSum, kAvg, kMin, kMax, kProd };

/// NumPy's and ml_dtypes' name, such as "bfloat16".
std::string_view name(DType dtype);
std::string_view name(Reduction reduction);
DType parse_dtype(std::string_view text);
Reduction parse_reduction(std::string_view text);

/// Bytes in one element.
std::int64_t size_of(DType dtype);

/// Real floating point, of any width.
constexpr bool is_float(DType t) { return t >= DType::kFloat8E4M3FN && t <= DType::kFloat64; }
constexpr bool is_complex(DType t) { return t >= DType::kComplex64; }

/// Whether a tensor enters a pending `reduction` with its value on one device and the identity on
/// the others. The other kinds replicate: the average, minimum or maximum of equals is that value.
constexpr bool enters_with_identity(Reduction reduction) {
  return reduction == Reduction::kSum || reduction == Reduction::kProd;
}

/// Throws InvalidArgument for an integer average, or a complex minimum or maximum.
void check_reducible(std::string_view operation, DType dtype, Reduction reduction);
/// Throws InvalidArgument unless the types are equal or both real floating point.
void check_castable(std::string_view operation, DType from, DType to);

/// A constant: sixteen bytes of equal elements.
using Fill = std::array<std::uint8_t, 16>;

}  // namespace shardmesh
