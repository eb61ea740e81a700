#pragma once

// Element arithmetic, shared by the CPU and the GPU so that both round alike.

#include <cstdint>
#include <cstring>
#include <optional>
#include <type_traits>

#include "shardmesh/core/dtype.h"

#ifdef __CUDACC__
#define SHARDMESH_INLINE __host__ __device__ __forceinline__
#else
#define SHARDMESH_INLINE inline
#endif

namespace shardmesh {

template <class To, class From>
SHARDMESH_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

/// A float narrower than 32 bits. Without infinities, the top exponent holds ordinary values and
/// only the code of all ones is a NaN.
template <class Bits, unsigned kExponent, unsigned kMantissa, bool kInfinities>
struct SmallFloat {
  Bits bits;

  static constexpr unsigned kDropped = 23 - kMantissa;
  static constexpr std::uint32_t kRebias = 128U - (1U << (kExponent - 1));
  static constexpr std::uint32_t kNan = (1U << (kExponent + kMantissa)) - 1;
  static constexpr std::uint32_t kOverflow = kInfinities ? kNan >> kMantissa << kMantissa : kNan;
  static constexpr std::uint32_t kFloatInfinity = 0x7f800000U;
  /// The float whose last place is worth one subnormal step.
  static constexpr std::uint32_t kSubnormalUnit = (kRebias + kDropped + 1) << 23U;

  /// Rounds to nearest, ties to even. Too large a value gives infinity, or else NaN.
  static SHARDMESH_INLINE SmallFloat from(float value) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Bits) == 2) {
      unsigned short code;
      if constexpr (kExponent == 8) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(value));
      if constexpr (kExponent == 5) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
      return {code};
    }
#endif
    const auto all = bits_as<std::uint32_t>(value);
    const std::uint32_t magnitude = all & 0x7fffffffU;
    const std::uint32_t half_step = (1U << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1U);
    std::uint32_t code = (magnitude - (kRebias << 23U) + half_step) >> kDropped;
    if (kRebias > 0 && magnitude < (kRebias + 1) << 23U) {
      // The addition does the rounding.
      const float sum = bits_as<float>(magnitude) + bits_as<float>(kSubnormalUnit);
      code = bits_as<std::uint32_t>(sum) - kSubnormalUnit;
    }
    code = magnitude > kFloatInfinity ? kNan : code > kOverflow ? kOverflow : code;
    return {static_cast<Bits>(code | all >> 31U << (kExponent + kMantissa))};
  }

  SHARDMESH_INLINE float widen() const {
    const std::uint32_t all = bits;
    if constexpr (kRebias == 0) return bits_as<float>(all << kDropped);
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Bits) == 2) {
      float value;
      asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
      return value;
    }
#endif
    const std::uint32_t code = all & kNan;
    std::uint32_t magnitude = (code << kDropped) + (kRebias << 23U);
    if (code >> kMantissa == 0) {
      const float sum = bits_as<float>(kSubnormalUnit + code);
      magnitude = bits_as<std::uint32_t>(sum - bits_as<float>(kSubnormalUnit));
    }
    if (code >= kOverflow) magnitude = code << kDropped | kFloatInfinity;
    return bits_as<float>(magnitude | all >> (kExponent + kMantissa) << 31U);
  }
};

using Float8E4M3FN = SmallFloat<std::uint8_t, 4, 3, false>;
using Float8E5M2 = SmallFloat<std::uint8_t, 5, 2, true>;
using Float16 = SmallFloat<std::uint16_t, 5, 10, true>;
using BFloat16 = SmallFloat<std::uint16_t, 8, 7, true>;

/// Any byte but zero is true.
struct Boolean {
  std::uint8_t byte;
};

template <class Real>
struct Complex {
  Real real;
  Real imag;
};

template <class T>
inline constexpr bool kIsSmallFloat = false;
template <class Bits, unsigned kExponent, unsigned kMantissa, bool kInfinities>
inline constexpr bool kIsSmallFloat<SmallFloat<Bits, kExponent, kMantissa, kInfinities>> = true;
template <class T>
inline constexpr bool kIsFloat = kIsSmallFloat<T> || std::is_floating_point_v<T>;

/// The type in which elements of `T` are reduced.
template <class T>
using Wide = std::conditional_t<kIsSmallFloat<T>, float, T>;

template <class T>
SHARDMESH_INLINE Wide<T> widen(T value) {
  if constexpr (kIsSmallFloat<T>) {
    return value.widen();
  } else {
    return value;
  }
}

/// As in PyTorch, a double reaches the small floats by way of float.
template <class T, class W>
SHARDMESH_INLINE T narrow(W value) {
  if constexpr (kIsSmallFloat<T>) {
    return T::from(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

/// One step of a reduction. Integers wrap, and a minimum or maximum keeps a NaN.
template <Reduction kOp, class W>
SHARDMESH_INLINE W combine(W a, W b) {
  constexpr bool kAdds = kOp == Reduction::kSum || kOp == Reduction::kAvg;
  if constexpr (std::is_same_v<W, Boolean>) {
    const bool any = kAdds || kOp == Reduction::kMax;
    return {
        static_cast<std::uint8_t>(any ? a.byte != 0 || b.byte != 0 : a.byte != 0 && b.byte != 0)};
  } else if constexpr (!std::is_arithmetic_v<W>) {
    if constexpr (kAdds) return {a.real + b.real, a.imag + b.imag};
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  } else if constexpr (kOp == Reduction::kMin || kOp == Reduction::kMax) {
    // NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself.
    return (kOp == Reduction::kMin ? b < a : b > a) || b != b ? b : a;
  } else if constexpr (std::is_integral_v<W>) {
    using Unsigned = std::conditional_t<sizeof(W) == 8, std::uint64_t, std::uint32_t>;
    const auto x = static_cast<Unsigned>(static_cast<std::make_unsigned_t<W>>(a));
    const auto y = static_cast<Unsigned>(static_cast<std::make_unsigned_t<W>>(b));
    return static_cast<W>(kAdds ? x + y : x * y);
  } else {
    return kAdds ? a + b : a * b;
  }
}

/// Turns a sum of `count` operands into their average.
template <class W>
SHARDMESH_INLINE W average(W sum, std::uint32_t count) {
  if constexpr (std::is_floating_point_v<W>) {
    return sum / static_cast<W>(count);
  } else if constexpr (std::is_integral_v<W> || std::is_same_v<W, Boolean>) {
    return sum;  // Refused before any work is planned.
  } else {
    return {average(sum.real, count), average(sum.imag, count)};
  }
}

/// Calls `visit` with a constant that names the step of `reduction`.
template <class Visit>
SHARDMESH_INLINE void visit_reduction(Reduction reduction, Visit visit) {
  switch (reduction) {
    case Reduction::kMin:
      return visit(std::integral_constant<Reduction, Reduction::kMin>());
    case Reduction::kMax:
      return visit(std::integral_constant<Reduction, Reduction::kMax>());
    case Reduction::kProd:
      return visit(std::integral_constant<Reduction, Reduction::kProd>());
    default:
      return visit(std::integral_constant<Reduction, Reduction::kSum>());
  }
}

/// Calls `visit` with a value of the type that stores `dtype`, which is real floating point.
template <class Visit>
SHARDMESH_INLINE void visit_float(DType dtype, Visit visit) {
  // clang-format off
  switch (dtype) {
    case DType::kFloat8E4M3FN: return visit(Float8E4M3FN{});
    case DType::kFloat8E5M2: return visit(Float8E5M2{});
    case DType::kFloat16: return visit(Float16{});
    case DType::kBFloat16: return visit(BFloat16{});
    case DType::kFloat32: return visit(float{});
    default: return visit(double{});
  }
  // clang-format on
}

/// Likewise, for any dtype. An opaque one is bytes.
template <class Visit>
SHARDMESH_INLINE void visit_dtype(DType dtype, Visit visit) {
  // clang-format off
  switch (dtype) {
    case DType::kBool: return visit(Boolean{});
    case DType::kInt8: return visit(std::int8_t{});
    case DType::kInt16: return visit(std::int16_t{});
    case DType::kInt32: return visit(std::int32_t{});
    case DType::kInt64: return visit(std::int64_t{});
#ifndef __CUDA_ARCH__  // The kernel only copies these.
    case DType::kFloat8E8M0FNU:
    case DType::kFloat8E4M3FNUZ:
    case DType::kFloat8E5M2FNUZ:
    case DType::kFloat4E2M1FNx2:
#endif
    case DType::kUInt8: return visit(std::uint8_t{});
    case DType::kUInt16: return visit(std::uint16_t{});
    case DType::kUInt32: return visit(std::uint32_t{});
    case DType::kUInt64: return visit(std::uint64_t{});
    case DType::kComplex64: return visit(Complex<float>{});
    case DType::kComplex128: return visit(Complex<double>{});
    default: return visit_float(dtype, visit);
  }
  // clang-format on
}

/// Sixteen bytes of elements that are each `fill`, or else 0 for a sum and 1 for a product.
struct Identity {
  alignas(16) unsigned char bytes[16];  // NOLINT(modernize-avoid-c-arrays): read by GPU code.

  static Identity of(DType dtype, Reduction reduction, const std::optional<Fill>& fill) {
    Identity identity{};
    if (fill) std::memcpy(identity.bytes, fill->data(), sizeof(bytes));
    if (fill || reduction != Reduction::kProd) return identity;
    visit_dtype(dtype, [&](auto one) {
      if constexpr (kIsSmallFloat<decltype(one)>) {
        one = decltype(one)::from(1);
      } else {
        one = {1};
      }
      for (unsigned at = 0; at < sizeof(bytes); at += sizeof(one)) {
        std::memcpy(identity.bytes + at, &one, sizeof(one));
      }
    });
    return identity;
  }
};

}  // namespace shardmesh
