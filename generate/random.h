#pragma once

// Counter-based random numbers, shared by the CPU and the GPU. They use only operations that IEEE
// 754 rounds one way, and no library function, so both give the same bits. Compile without fused
// multiply-adds.

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "shardmesh/runtime/scalar.h"

namespace shardmesh::random {

using Block = std::array<std::uint32_t, 4>;

struct Product {
  std::uint32_t low;
  std::uint32_t high;
};

SHARDMESH_INLINE Product multiply(std::uint32_t a, std::uint32_t b) {
#ifdef __CUDA_ARCH__
  Product product;  // The compiler would take two instructions.
  asm("{ .reg .u64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(product.low), "=r"(product.high)
      : "r"(a), "r"(b));
  return product;
#else
  const std::uint64_t wide = std::uint64_t{a} * b;
  return {static_cast<std::uint32_t>(wide), static_cast<std::uint32_t>(wide >> 32U)};
#endif
}

/// Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).
SHARDMESH_INLINE Block philox(Block counter, std::uint64_t key) {
  auto key0 = static_cast<std::uint32_t>(key);
  auto key1 = static_cast<std::uint32_t>(key >> 32U);
  for (int round = 0; round < 10; ++round) {
    const Product a = multiply(counter[0], 0xd2511f53U);
    const Product b = multiply(counter[2], 0xcd9e8d57U);
    counter = {b.high ^ counter[1] ^ key0, b.low, a.high ^ counter[3] ^ key1, a.low};
    key0 += 0x9e3779b9U;
    key1 += 0xbb67ae85U;
  }
  return counter;
}

/// The unsigned integer of a float's width.
template <class Real>
using WordOf = std::conditional_t<sizeof(Real) == 4, std::uint32_t, std::uint64_t>;

/// One of a block's four 32-bit or two 64-bit words.
template <class Word>
SHARDMESH_INLINE Word word(const Block& block, std::size_t i) {
  if constexpr (sizeof(Word) == 4) {
    return block[i];
  } else {
    return block[2 * i] | Word{block[2 * i + 1]} << 32U;
  }
}

/// A multiple of 2^-24 or 2^-53 in [0, 1).
template <class Real>
SHARDMESH_INLINE Real unit(WordOf<Real> bits) {
  constexpr unsigned kDigits = std::numeric_limits<Real>::digits;
  constexpr Real kStep = 1 / static_cast<Real>(WordOf<Real>{1} << kDigits);
  return static_cast<Real>(bits >> (8 * sizeof(Real) - kDigits)) * kStep;
}

/// An integer in [0, count), each with a probability within 2^-64 of the right one.
SHARDMESH_INLINE std::uint64_t below(std::uint64_t bits, std::uint64_t count) {
#ifdef __CUDA_ARCH__
  return __umul64hi(bits, count);
#else
  return static_cast<std::uint64_t>(__extension__ static_cast<unsigned __int128>(bits) * count >>
                                    64U);
#endif
}

// The GPU's own quotient and root first look for extreme operands, which these never get. Like
// those, they refine an estimate until it is correctly rounded.

/// For a divisor near 2, and a quotient that is 0 or normal.
template <class Real>
SHARDMESH_INLINE Real quotient(Real a, Real b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
    inverse = __fmaf_rn(inverse, __fmaf_rn(-b, inverse, 1), inverse);
    const float estimate = a * inverse;
    return __fmaf_rn(inverse, __fmaf_rn(-b, estimate, a), estimate);
  }
#endif
  return a / b;
}

/// Of a zero, or of a number from 2^-100 to 2^100.
template <class Real>
SHARDMESH_INLINE Real root(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == 4) {
    float inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(fmaxf(x, 0x1p-100F)));
    const float estimate = x * inverse;
    return __fmaf_rn(__fmaf_rn(-estimate, estimate, x), 0.5F * inverse, estimate);
  }
#endif
  return std::sqrt(x);
}

/// 1/k + x/(k+2) + x^2/(k+4) + ...
template <int kK, int kTerms, class Real>
SHARDMESH_INLINE Real odd_reciprocal_series(Real x) {
  constexpr Real kFirst = Real{1} / kK;
  if constexpr (kTerms == 1) {
    return kFirst;
  } else {
    return kFirst + x * odd_reciprocal_series<kK + 2, kTerms - 1>(x);
  }
}

/// For a power of two, whose product is exact, so that the GPU may fuse it with the sum.
template <class Real>
SHARDMESH_INLINE Real scaled_sum(Real power, Real x, Real y) {
#ifdef __CUDA_ARCH__
  return fma(power, x, y);
#else
  return power * x + y;
#endif
}

/// -2 times the natural logarithm of a normal, positive number.
template <class Real>
SHARDMESH_INLINE Real minus_two_logarithms(Real x) {
  using Word = WordOf<Real>;
  constexpr unsigned kFraction = std::numeric_limits<Real>::digits - 1;
  constexpr Real kRootHalf = std::numbers::sqrt2_v<Real> / 2;
  // x is m * 2^exponent, with m within a factor of sqrt(2) of 1.
  const auto above =
      static_cast<std::make_signed_t<Word>>(bits_as<Word>(x) - bits_as<Word>(Real{kRootHalf}));
  const auto exponent = above >> kFraction;  // NOLINT(bugprone-signed-bitwise): it floors.
  const Real m = bits_as<Real>(bits_as<Word>(x) - (static_cast<Word>(exponent) << kFraction));
  const Real s = quotient(m - 1, m + 1);
  const Real series = odd_reciprocal_series < 1, sizeof(Real) == 4 ? 5 : 11 > (s * s);
  constexpr Real kMinusTwoLogTwo = -2 * std::numbers::ln2_v<Real>;
  return scaled_sum<Real>(-4, s * series, static_cast<Real>(exponent) * kMinusTwoLogTwo);
}

/// Of the square of t: cos(t) for kK = 1, and sin(t) / t for kK = 2.
template <int kK, int kTerms, class Real>
SHARDMESH_INLINE Real alternating_series(Real square) {
  if constexpr (kTerms == 1) {
    return 1;
  } else if constexpr (kK == 1) {
    return scaled_sum<Real>(-0.5, square * alternating_series<kK + 2, kTerms - 1>(square), 1);
  } else {
    constexpr Real kFactor = Real{1} / (kK * (kK + 1));
    return 1 - square * kFactor * alternating_series<kK + 2, kTerms - 1>(square);
  }
}

/// Two independent standard normal numbers, by the transform of Box and Muller.
template <class Real>
SHARDMESH_INLINE std::array<Real, 2> normal_pair(WordOf<Real> radial, WordOf<Real> angular) {
  using Word = WordOf<Real>;
  constexpr int kTerms = sizeof(Real) == 4 ? 6 : 10;
  constexpr Real kStep = Real{0.5} / static_cast<Real>(Word{1} << (8 * sizeof(Word) - 1));
  constexpr Real kAngleStep = std::numbers::pi_v<Real> / 2 * kStep;
  const Real radius =
      root(minus_two_logarithms(scaled_sum(kStep, static_cast<Real>(radial), kStep / 2)));
  // The top two bits count quarter turns, and the rest add up to an eighth either way.
  const Word quarters = angular >> (8 * sizeof(Word) - 2);
  const Real t =
      static_cast<Real>(static_cast<std::make_signed_t<Word>>(angular << 2U)) * kAngleStep;
  const Real signed_radius = (quarters & 2U) != 0 ? -radius : radius;
  const Real x = signed_radius * alternating_series<1, kTerms>(t * t);
  const Real y = signed_radius * (t * alternating_series<2, kTerms>(t * t));
  const bool turned = (quarters & 1U) != 0;
  return {turned ? -y : x, turned ? x : y};
}

}  // namespace shardmesh::random
