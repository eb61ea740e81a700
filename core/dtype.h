#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#pragma GCC visibility push(default)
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
  kFloat8E8M0FNU,
  kFloat8E4M3FNUZ,
  kFloat8E5M2FNUZ,
  kFloat4E2M1FNx2,  ///< One element is a byte with two values; the first is in the low half.
};
inline constexpr int kNumDTypes = static_cast<int>(DType::kFloat4E2M1FNx2) + 1;

/// How the components along a mesh axis combine into the tensor's value.
enum class Reduction : std::uint8_t { kSum, kAvg, kMin, kMax, kProd };

/// NumPy's, ml_dtypes' or PyTorch's name, such as "bfloat16".
std::string_view name(DType dtype);
std::string_view name(Reduction reduction);
DType parse_dtype(std::string_view text);
Reduction parse_reduction(std::string_view text);

/// Bytes in one element.
std::int64_t size_of(DType dtype);

/// Real floating point that can be cast and reduced.
constexpr bool is_float(DType t) { return t >= DType::kFloat8E4M3FN && t <= DType::kFloat64; }
constexpr bool is_complex(DType t) { return t == DType::kComplex64 || t == DType::kComplex128; }
/// Moved byte for byte, and never cast or reduced.
constexpr bool is_opaque(DType t) { return t >= DType::kFloat8E8M0FNU; }

/// Whether a tensor enters a pending `reduction` with its value on one device and the identity on
/// the others. The other kinds replicate: the average, minimum or maximum of equals is that value.
constexpr bool enters_with_identity(Reduction reduction) {
  return reduction == Reduction::kSum || reduction == Reduction::kProd;
}

/// Throws InvalidArgument for an integer average, a complex minimum or maximum, or an opaque dtype.
void check_reducible(std::string_view operation, DType dtype, Reduction reduction);
/// Throws InvalidArgument unless the types are equal or both real floating point.
void check_castable(std::string_view operation, DType from, DType to);

/// A constant: sixteen bytes of equal elements.
using Fill = std::array<std::uint8_t, 16>;

}  // namespace shardmesh
#pragma GCC visibility pop
