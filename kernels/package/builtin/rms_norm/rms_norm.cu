using shardmesh::int64;
using Pack = shardmesh::Pack<T, VECTOR>;

extern "C" __global__ void __launch_bounds__(THREADS)
    rms_norm(const Pack* __restrict__ x, const Pack* __restrict__ scale, Pack* __restrict__ y,
             int64 rows, int64 width, float epsilon) {
  const int64 row_packs = width / VECTOR;
  const shardmesh::RowLane<Pack, LANES> lane(x, rows, row_packs);

  float squares = 0;
  lane.for_each([&](const Pack& pack, int64) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) squares += float(pack[i]) * float(pack[i]);
  });
  const float factor = rsqrtf(shardmesh::sum_lanes<LANES>(squares) / float(width) + epsilon);

  lane.for_each([&](const Pack& pack, int64 at) {
    Pack result = scale[at];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) result[i] = float(pack[i]) * factor * float(result[i]);
    y[lane.row() * row_packs + at] = result;
  });
}
