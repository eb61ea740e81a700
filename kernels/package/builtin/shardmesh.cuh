// What the CUDA source of every kernel package can use. It needs none of the toolkit's headers.
#pragma once

namespace shardmesh {

// A type variable is one of these, by its dtype's name, or bool.

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

struct float16 {
  float16() = default;
  __device__ float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  uint16 bits;
};

struct bfloat16 {
  bfloat16() = default;
  __device__ bfloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const { return __uint_as_float(uint32{bits} << 16); }

  uint16 bits;
};

struct float8_e4m3fn {
  uint8 bits;
};
struct float8_e5m2 {
  uint8 bits;
};
struct complex64 {
  float real, imag;
};
struct complex128 {
  double real, imag;
};

template <class Element>
struct Widen {
  using type = Element;
};
template <>
struct Widen<float16> {
  using type = float;
};
template <>
struct Widen<bfloat16> {
  using type = float;
};
/// The type to compute in.
template <class Element>
using Wide = typename Widen<Element>::type;

/// Elements that one instruction loads or stores. Every tensor is aligned for a pack of 16 bytes.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Pack {
  __device__ Element& operator[](int i) { return elements[i]; }
  __device__ const Element& operator[](int i) const { return elements[i]; }

  Element elements[kCount];
};

/// Combines the values of each `kLanes` neighbouring threads, a power of two, and gives all of them
/// the result. Every thread of the block calls it. Above 32, the block has exactly `kLanes`.
template <int kLanes, class Value, class Combine>
__device__ Value reduce_lanes(Value value, Combine combine) {
  constexpr int kWarp = 32;
#pragma unroll
  for (int distance = (kLanes < kWarp ? kLanes : kWarp) / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  if constexpr (kLanes > kWarp) {
    __shared__ Value parts[kLanes / kWarp];
    __syncthreads();  // An earlier call may still be reading them.
    if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = reduce_lanes<kLanes / kWarp>(parts[threadIdx.x % (kLanes / kWarp)], combine);
  }
  return value;
}

template <int kLanes, class Value>
__device__ Value sum_lanes(Value value) {
  return reduce_lanes<kLanes>(value, [](Value a, Value b) { return a + b; });
}

/// One of the `kLanes` threads that share a row of packs. It keeps its first packs in registers, so
/// a row of up to 4 * kLanes is read from memory once, however many passes there are.
template <class RowPack, int kLanes>
class RowLane {
 public:
  /// Each block takes the next blockDim.x / kLanes rows. Past the last, a lane has no packs.
  __device__ RowLane(const RowPack* packs, int64 rows, int64 row_packs) {
    row_ = blockIdx.x * int64{blockDim.x / kLanes} + threadIdx.x / kLanes;
    count_ = row_ < rows ? row_packs : 0;
    packs_ = packs + row_ * count_;
#pragma unroll
    for (int k = 0; k < kKept; ++k) {
      if (column(k) < count_) kept_[k] = packs_[column(k)];
    }
  }

  __device__ int64 row() const { return row_; }

  /// Calls `visit(pack, its index in the row)`.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kKept; ++k) {
      if (column(k) < count_) visit(kept_[k], column(k));
    }
    for (int64 at = column(kKept); at < count_; at += kLanes) visit(RowPack(packs_[at]), at);
  }

 private:
  static constexpr int kKept = 4;
  __device__ static int column(int k) { return k * kLanes + threadIdx.x % kLanes; }

  int64 row_;
  int64 count_;
  const RowPack* packs_;
  RowPack kept_[kKept];
};

}  // namespace shardmesh
