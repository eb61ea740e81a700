#pragma once

// A thread's chunks of values and of codes, in registers. The hardware's conversions round as
// those of arithmetic.h do.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "shardmesh/quantize/cuda/tiling.h"

namespace shardmesh::quantize {

template <Element kElement>
__device__ __forceinline__ std::uint32_t pack_pair(float low, float high) {
  if constexpr (kElement == Element::kFloat16) {
    return bits_as<std::uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  } else {
    return bits_as<std::uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
}

/// Values to encode. Those of two bytes stay in pairs.
template <Element kElement>
struct Values {
  static constexpr bool kPairs = kElement != Element::kFloat32;
  static constexpr int kWords = kPairs ? kEncodeChunk / 2 : kEncodeChunk;
  static constexpr int kBytesEach = kElement < Element::kFloat32 ? 2 : 4;

  __device__ __forceinline__ void load(const std::byte* from, bool live) {
#pragma unroll
    for (int v = 0; v < kEncodeChunk * kBytesEach / 16; ++v) {
      const uint4 four = live ? __ldg(reinterpret_cast<const uint4*>(from) + v) : uint4{};
      if constexpr (kElement == Element::kFloat32ViaBFloat16) {
        words[2 * v] = pack_pair<kElement>(bits_as<float>(four.x), bits_as<float>(four.y));
        words[2 * v + 1] = pack_pair<kElement>(bits_as<float>(four.z), bits_as<float>(four.w));
      } else {
        words[4 * v] = four.x;
        words[4 * v + 1] = four.y;
        words[4 * v + 2] = four.z;
        words[4 * v + 3] = four.w;
      }
    }
  }

  static __device__ __forceinline__ float half_of(std::uint32_t word, int high) {
    if constexpr (kElement == Element::kFloat16) {
      return Float16{static_cast<std::uint16_t>(word >> 16 * high)}.widen();
    } else {
      return bits_as<float>(high != 0 ? word & 0xffff0000U : word << 16U);
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kPairs) {
      return half_of(words[i / 2], i % 2);
    } else {
      return bits_as<float>(words[i]);
    }
  }

  __device__ __forceinline__ Magnitude largest() const {
    std::uint32_t most = 0;
#pragma unroll
    for (const std::uint32_t word : words)
      most = kPairs ? __vmaxu2(most, word & 0x7fff7fffU) : max(most, word & 0x7fffffffU);
    return kPairs ? magnitude_of(half_of(max(most & 0xffffU, most >> 16U), 0)) : most;
  }

  std::uint32_t words[kWords];
};

/// The codes of a chunk. Packed ones take `x` and `y` alone.
template <class Scaled>
__device__ __forceinline__ uint4 e4m3_codes(Scaled scaled) {
  const auto pair = [&](int i) -> std::uint32_t {
    return __nv_cvt_float2_to_fp8x2({scaled(i), scaled(i + 1)}, __NV_SATFINITE, __NV_E4M3);
  };
  const auto word = [&](int i) { return pair(i) | pair(i + 2) << 16U; };
  return {word(0), word(4), word(8), word(12)};
}

template <class Scaled>
__device__ __forceinline__ uint4 e2m1_codes(Scaled scaled) {
  const auto word = [&](int first) {
    // The rounders that do not leave at the top are those of the two lowest codes.
    std::uint32_t sizes = 0;
    std::uint32_t tops = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      const float value = scaled(first + i);
      sizes = sizes * 16 + e2m1_on_rounder(value);
      tops = __funnelshift_l(bits_as<std::uint32_t>(value), tops, 4);
    }
    return (sizes - kRounderBits * 17) | (tops & 0x88888888U);
  };
  return {word(0), word(8), 0, 0};
}

template <Element kElement>
__device__ __forceinline__ uint4 codes_of(const Rule& rule, const Values<kElement>& values,
                                          float factor) {
  if (factor == 0) return {};
  const auto product = [&](int i) { return values[i] * factor; };
  if (rule.packed) return e2m1_codes(product);
  if (rule.divides()) return e4m3_codes([&](int i) { return values[i] / factor; });
  return e4m3_codes(product);
}

/// The values of the four E2M1 codes at the bottom of `codes`, as the top bytes of float16s.
__device__ __forceinline__ std::uint32_t e2m1_tops(std::uint32_t codes) {
  const std::uint32_t sizes = __byte_perm(0x3e3c3800U, 0x46444240U, codes & 0x7777U);
  return sizes | (__byte_perm(codes << 4U, codes, 0x5140U) & 0x80808080U);
}

/// Writes the values of eight codes. Packed ones are in `x` alone.
template <Element kElement, bool kPacked>
__device__ __forceinline__ void store_values(uint2 codes, float scale, std::byte* to) {
  if constexpr (kPacked) codes = {e2m1_tops(codes.x), e2m1_tops(codes.x >> 16U)};
  float values[kDecodeChunk];
#pragma unroll
  for (int i = 0; i < kDecodeChunk; i += 2) {
    const std::uint32_t four = i < 4 ? codes.x : codes.y;
    const auto pair = static_cast<__nv_fp8x2_storage_t>(four >> 8 * (i % 4));
    const float2 both = __half22float2(
        kPacked ? bits_as<__half2_raw>(__byte_perm(four, 0, i % 4 == 0 ? 0x1404U : 0x3424U))
                : __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
    values[i] = both.x;
    values[i + 1] = both.y;
  }
#pragma unroll
  for (float& value : values) value *= scale;
  if constexpr (kElement == Element::kFloat32) {
    reinterpret_cast<float4*>(to)[0] = {values[0], values[1], values[2], values[3]};
    reinterpret_cast<float4*>(to)[1] = {values[4], values[5], values[6], values[7]};
  } else {
    const auto word = [&](int i) { return pack_pair<kElement>(values[i], values[i + 1]); };
    *reinterpret_cast<uint4*>(to) = {word(0), word(2), word(4), word(6)};
  }
}

}  // namespace shardmesh::quantize
