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

/// Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).
SHARDMESH_INLINE Block philox(Block counter, std::uint64_t key) {
  auto key0 = static_cast<std::uint32_t>(key);
  auto key1 = static_cast<std::uint32_t>(key >> 32U);
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t a = std::uint64_t{0xd2511f53U} * counter[0];
    const std::uint64_t b = std::uint64_t{0xcd9e8d57U} * counter[2];
    counter = {
        static_cast<std::uint32_t>(b >> 32U) ^ counter[1] ^ key0, static_cast<std::uint32_t>(b),
        static_cast<std::uint32_t>(a >> 32U) ^ counter[3] ^ key1, static_cast<std::uint32_t>(a)};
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

/// The natural logarithm of a normal, positive number.
template <class Real>
SHARDMESH_INLINE Real logarithm(Real x) {
  using Word = WordOf<Real>;
  constexpr unsigned kFraction = std::numeric_limits<Real>::digits - 1;
  constexpr Real kRootHalf = std::numbers::sqrt2_v<Real> / 2;
  constexpr Real kLogTwo = std::numbers::ln2_v<Real>;
  // x is m * 2^exponent, with m within a factor of sqrt(2) of 1.
  const auto above =
      static_cast<std::make_signed_t<Word>>(bits_as<Word>(x) - bits_as<Word>(Real{kRootHalf}));
  const auto exponent = above >> kFraction;  // NOLINT(bugprone-signed-bitwise): it floors.
  const Real m = bits_as<Real>(bits_as<Word>(x) - (static_cast<Word>(exponent) << kFraction));
  const Real s = (m - 1) / (m + 1);
  const Real series = odd_reciprocal_series < 1, sizeof(Real) == 4 ? 5 : 11 > (s * s);
  return static_cast<Real>(exponent) * kLogTwo + 2 * s * series;
}

/// Of the square of t: cos(t) for kK = 1, and sin(t) / t for kK = 2.
template <int kK, int kTerms, class Real>
SHARDMESH_INLINE Real alternating_series(Real square) {
  if constexpr (kTerms == 1) {
    return 1;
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
  const Real radius = std::sqrt(-2 * logarithm((static_cast<Real>(radial) + Real{0.5}) * kStep));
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
