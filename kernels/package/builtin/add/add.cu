using shardmesh::int64;
using Pack = shardmesh::Pack<T, VECTOR>;

__device__ T sum(T a, T b) { return T(shardmesh::Wide<T>(a) + shardmesh::Wide<T>(b)); }

__device__ void add_pack(const T* a, const T* b, T* c) {
  const Pack left = *reinterpret_cast<const Pack*>(a);
  const Pack right = *reinterpret_cast<const Pack*>(b);
  Pack result;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) result[i] = sum(left[i], right[i]);
  *reinterpret_cast<Pack*>(c) = result;
}

__device__ int64 first_element() { return (blockIdx.x * int64{blockDim.x} + threadIdx.x) * VECTOR; }

#ifndef RANK

extern "C" __global__ void add(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ c,
                               int64 size) {
  const int64 first = first_element();
  if (first + VECTOR <= size) return add_pack(a + first, b + first, c + first);
  for (int64 i = first; i < size; ++i) c[i] = sum(a[i], b[i]);
}

#else

// The extents and the inputs' strides are innermost first. A stride of 0 broadcasts.
extern "C" __global__ void add_broadcast(const T* __restrict__ a, const T* __restrict__ b,
                                         T* __restrict__ c, int64 size, int64 n0, int64 n1,
                                         int64 n2, int64 n3, int64 n4, int64 a0, int64 a1, int64 a2,
                                         int64 a3, int64 a4, int64 a5, int64 b0, int64 b1, int64 b2,
                                         int64 b3, int64 b4, int64 b5) {
  const int64 extents[] = {n0, n1, n2, n3, n4, 1};
  const int64 a_strides[] = {a0, a1, a2, a3, a4, a5};
  const int64 b_strides[] = {b0, b1, b2, b3, b4, b5};
  const int64 first = first_element();
  if (first >= size) return;
  int64 rest = first;
#pragma unroll
  for (int d = 0; d < RANK; ++d) {
    const int64 outer = d + 1 < RANK ? rest / extents[d] : 0;
    const int64 index = rest - outer * extents[d];
    a += index * a_strides[d];
    b += index * b_strides[d];
    rest = outer;
  }
  add_pack(a, b, c + first);
}

#endif
