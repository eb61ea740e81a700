using shardmesh::int64;
using Pack = shardmesh::Pack<T, VECTOR>;

// NaN passes through.
__device__ T rectify(T x) { return shardmesh::Wide<T>(x) <= 0 ? T(0) : x; }

extern "C" __global__ void relu(const T* __restrict__ x, T* __restrict__ y, int64 size) {
  const int64 first = (blockIdx.x * int64{blockDim.x} + threadIdx.x) * VECTOR;
  if (first + VECTOR > size) {
    for (int64 i = first; i < size; ++i) y[i] = rectify(x[i]);
    return;
  }
  Pack pack = *reinterpret_cast<const Pack*>(x + first);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) pack[i] = rectify(pack[i]);
  *reinterpret_cast<Pack*>(y + first) = pack;
}
