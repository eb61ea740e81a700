using shardmesh::int64;
using Pack = shardmesh::Pack<T, VECTOR>;
using Sum = shardmesh::Wide<T>;

__device__ Sum sum_of(Pack pack) {
  Sum sum = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sum += Sum(pack[i]);
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    reduce_sum(const Pack* __restrict__ data, T* __restrict__ reduced, int64 rows, int64 width) {
  const shardmesh::RowLane<Pack, LANES> lane(data, rows, width / VECTOR);
  Sum sum = 0;
  lane.for_each([&](const Pack& pack, int64) { sum += sum_of(pack); });
  sum = shardmesh::sum_lanes<LANES>(sum);
  if (lane.row() < rows && threadIdx.x % LANES == 0) reduced[lane.row()] = T(sum);
}

// For a few long rows: row blockIdx.y is shared by gridDim.x blocks. The last of them to finish
// adds up their parts in a fixed order, so the result is the same on every run and replica. The
// workspace has, for each row, a count of the finished blocks and then the parts, 8 bytes each.
extern "C" __global__ void __launch_bounds__(THREADS)
    reduce_long_sum(const Pack* __restrict__ data, T* __restrict__ reduced, int64* workspace,
                    int64 width) {
  const int64 row_packs = width / VECTOR;
  data += blockIdx.y * row_packs;
  workspace += blockIdx.y * (gridDim.x + int64{1});
  volatile Sum* parts = reinterpret_cast<Sum*>(workspace + 1);

  Sum sum = 0;
#pragma unroll 4
  for (int64 at = blockIdx.x * LANES + threadIdx.x; at < row_packs; at += gridDim.x * LANES) {
    sum += sum_of(data[at]);
  }
  sum = shardmesh::sum_lanes<LANES>(sum);
  bool last = false;
  if (threadIdx.x == 0) {
    parts[blockIdx.x] = sum;
    __threadfence();
    last = atomicAdd(reinterpret_cast<unsigned*>(workspace), 1U) + 1 == gridDim.x;
    __threadfence();
  }
  if (!__syncthreads_or(last)) return;

  sum = 0;
  for (unsigned part = threadIdx.x; part < gridDim.x; part += LANES) sum += parts[part];
  sum = shardmesh::sum_lanes<LANES>(sum);
  if (threadIdx.x == 0) reduced[blockIdx.y] = T(sum);
}
