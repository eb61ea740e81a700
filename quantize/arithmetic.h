#pragma once

// The formulas of the quantised formats, shared by the CPU and the GPU so that both give the same
// bits. Every step is one float32 operation, rounded to nearest; the build forbids fusing them.

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "shardmesh/runtime/scalar.h"

namespace shardmesh::quantize {

enum class Formula : std::uint8_t {
  kVllmBlock,
  kVllmChannel,
  kVllmTensor,
  kTransformers,
  kFloor,
  kCeil,
  kEven,
  kNvidia,
};

/// What a kernel needs to know of a format.
struct Rule {
  Formula formula;
  DType scale_dtype;
  bool packed;  ///< E2M1 codes, two to a byte, rather than E4M3.
  bool power_of_two;
  bool from_bfloat16;

  /// Whether codes are quotients by `BlockScale::factor`, rather than products.
  SHARDMESH_INLINE bool divides() const {
    return formula == Formula::kVllmChannel || formula == Formula::kVllmTensor;
  }
};

inline constexpr float kLargestE4M3 = 448;
inline constexpr float kLargestE2M1 = 6;
inline constexpr std::uint32_t kInfinityBits = 0x7f800000U;
inline constexpr std::uint32_t kNanBits = 0x7fc00000U;

/// The bits of a value's magnitude. As integers they have the magnitudes' order, with NaN on top.
using Magnitude = std::uint32_t;

SHARDMESH_INLINE Magnitude magnitude_of(float value) {
  return bits_as<std::uint32_t>(value) & 0x7fffffffU;
}

SHARDMESH_INLINE float at_least(float value, float least) { return value < least ? least : value; }
SHARDMESH_INLINE float at_most(float value, float most) { return value > most ? most : value; }

SHARDMESH_INLINE float from_e8m0(std::uint32_t code) {
  return bits_as<float>(code == 0 ? 1U << 22U : code == 255 ? kNanBits : code << 23U);
}

/// The E8M0 code of the least power of two that is `value` or more.
SHARDMESH_INLINE std::uint32_t e8m0_above(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  return bits <= 1U << 22U ? 0 : (bits + 0x7fffffU) >> 23U;
}

SHARDMESH_INLINE std::uint8_t to_e4m3(float value) {
  return Float8E4M3FN::from(at_most(at_least(value, -kLargestE4M3), kLargestE4M3)).bits;
}

/// 2^23, whose last place is worth 1. Adding it rounds to an integer, and leaves that in the low
/// bits.
inline constexpr std::uint32_t kRounderBits = 150U << 23U;

/// `kRounderBits` plus the E2M1 code of a value's magnitude. The codes 0 to 7 stand for 0, 0.5, 1,
/// 1.5, 2, 3, 4 and 6, so a code is the lowest of three straight lines and 7, rounded.
SHARDMESH_INLINE std::uint32_t e2m1_on_rounder(float value) {
  const auto line = [value](float slope, float offset) {
#ifdef __CUDA_ARCH__
    return bits_as<std::uint32_t>(fmaf(fabsf(value), slope, 0x1p23F + offset));
#else  // The product is exact, so the two agree.
    return bits_as<std::uint32_t>(std::abs(value) * slope + (0x1p23F + offset));
#endif
  };
  const auto lower = [](std::uint32_t a, std::uint32_t b) { return a < b ? a : b; };
  return lower(lower(line(2, 0), line(1, 2)), lower(line(0.5F, 4), kRounderBits + 7));
}

SHARDMESH_INLINE std::uint32_t to_e2m1(float value) {
  return (e2m1_on_rounder(value) & 7U) | (bits_as<std::uint32_t>(value) >> 28U & 8U);
}

SHARDMESH_INLINE float from_e2m1(std::uint32_t code) {
  const std::uint32_t size = code & 7U;
  const std::uint32_t bits = size < 2 ? size * (126U << 23U) : (size + 252U) << 22U;
  return bits_as<float>(bits | (code & 8U) << 28U);
}

/// The scale of a whole nvfp4 matrix. Its floor keeps every block's factor finite.
SHARDMESH_INLINE float global_scale_of(Magnitude largest) {
  if (largest >= kInfinityBits) return bits_as<float>(kNanBits);
  return at_least(bits_as<float>(largest) / (kLargestE4M3 * kLargestE2M1), 0x1p-120F);
}

struct BlockScale {
  float scale;
  float factor;  ///< Turns a value into a code. It is 0 if the scale is NaN; then every code is 0.
};

SHARDMESH_INLINE BlockScale fp8_scale_of(const Rule& rule, float largest) {
  BlockScale found{largest / kLargestE4M3, 0};
  if (rule.formula == Formula::kTransformers) {
    found.factor = 1 / largest * kLargestE4M3;
    if (magnitude_of(found.factor) >= kInfinityBits) found.factor = 1;
    found.scale = 1 / found.factor;
    if (!rule.power_of_two) return found;
  } else if (rule.formula == Formula::kVllmBlock) {
    found.scale = at_least(largest, 1e-4F) / kLargestE4M3;
  } else if (rule.formula == Formula::kVllmChannel) {
    found.scale = at_least(found.scale, 1 / (kLargestE4M3 * 512));
  } else if (found.scale == 0) {
    found.scale = 0x1p-23F;
  }
  if (rule.power_of_two) found.scale = from_e8m0(e8m0_above(at_least(found.scale, 0x1p-126F)));
  return {found.scale, rule.divides() ? found.scale : 1 / found.scale};
}

SHARDMESH_INLINE BlockScale mx_scale_of(const Rule& rule, Magnitude largest) {
  std::uint32_t code = 0;
  if (rule.formula == Formula::kCeil) {
    code = e8m0_above(bits_as<float>(largest) / (rule.packed ? kLargestE2M1 : kLargestE4M3));
    if (code == 0) return {from_e8m0(0), 1};
  } else {
    if (rule.formula == Formula::kEven) largest += 1U << (rule.packed ? 21U : 19U);
    const std::uint32_t top = rule.packed ? 2 : 8;  // The exponent of the largest code.
    code = largest >> 23U > top ? (largest >> 23U) - top : 0;
  }
  return {from_e8m0(code), bits_as<float>((254U - (code == 0 ? 1 : code)) << 23U)};
}

/// `global` matters to nvfp4 alone.
SHARDMESH_INLINE BlockScale scale_of(const Rule& rule, Magnitude largest, float global) {
  if (largest >= kInfinityBits || magnitude_of(global) >= kInfinityBits)
    return {bits_as<float>(kNanBits), 0};
  if (rule.formula < Formula::kFloor) return fp8_scale_of(rule, bits_as<float>(largest));
  if (rule.formula != Formula::kNvidia) return mx_scale_of(rule, largest);
  const float exact = bits_as<float>(largest) / kLargestE2M1 / global;
  // Within these bounds E4M3 is a float with three bits of mantissa.
  const auto bits = bits_as<std::uint32_t>(at_most(at_least(exact, 0x1p-6F), kLargestE4M3));
  const auto scale = bits_as<float>((bits + 0x7ffffU + (bits >> 20U & 1U)) & 0xfff00000U);
  return {scale, 1 / global / scale};
}

/// What is rounded to give a value's code.
SHARDMESH_INLINE float scaled(const Rule& rule, float value, float factor) {
  return factor == 0 ? 0 : rule.divides() ? value / factor : value * factor;
}

/// Stores a scale that the dtype holds exactly.
SHARDMESH_INLINE void store_scale(DType dtype, std::byte* to, float scale) {
  const auto bits = bits_as<std::uint32_t>(scale);
  if (dtype == DType::kFloat32) {
    *reinterpret_cast<float*>(to) = scale;
  } else if (dtype == DType::kFloat8E8M0FNU) {
    *to = static_cast<std::byte>(bits >> 23U);
  } else {
    *to = static_cast<std::byte>(bits == kNanBits ? 0x7fU : (bits >> 20U) - (120U << 3U));
  }
}

SHARDMESH_INLINE float load_float(DType dtype, const std::byte* from) {
  if (dtype == DType::kFloat8E8M0FNU) return from_e8m0(static_cast<std::uint32_t>(*from));
  float value = 0;
  visit_float(dtype, [&](auto type) {
    value = static_cast<float>(widen(*reinterpret_cast<const decltype(type)*>(from)));
  });
  return value;
}

}  // namespace shardmesh::quantize
