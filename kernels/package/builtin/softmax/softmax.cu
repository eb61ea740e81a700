using shardmesh::int64;
using Pack = shardmesh::Pack<T, VECTOR>;

extern "C" __global__ void __launch_bounds__(THREADS)
    softmax(const Pack* __restrict__ x, Pack* __restrict__ y, int64 rows, int64 width) {
  const int64 row_packs = width / VECTOR;
  const shardmesh::RowLane<Pack, LANES> lane(x, rows, row_packs);

  float peak = __uint_as_float(0xff800000);  // Minus infinity.
  lane.for_each([&](const Pack& pack, int64) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) peak = fmaxf(peak, float(pack[i]));
  });
  peak = shardmesh::reduce_lanes<LANES>(peak, [](float a, float b) { return fmaxf(a, b); });

  float total = 0;
  lane.for_each([&](const Pack& pack, int64) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) total += expf(float(pack[i]) - peak);
  });
  const float factor = 1 / shardmesh::sum_lanes<LANES>(total);

  lane.for_each([&](const Pack& pack, int64 at) {
    Pack result;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) result[i] = expf(float(pack[i]) - peak) * factor;
    y[lane.row() * row_packs + at] = result;
  });
}
