// The quick kernels read a tile once, into registers, and write it from there. So a block is
// measured and encoded for the price of one copy.

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include "shardmesh/quantize/cuda/chunks.cuh"

namespace shardmesh::quantize {
namespace {

namespace groups = cooperative_groups;

constexpr unsigned kAllLanes = 0xffffffffU;

/// This group's task, and its number among that task's groups.
__device__ __forceinline__ const TiledTask& find_task(const Launch& launch, std::uint32_t& number) {
  std::uint32_t low = 0;
  for (std::uint32_t high = launch.num_tasks - 1; low < high;) {
    const std::uint32_t middle = (low + high) / 2;
    if (__ldg(launch.ends + middle) > blockIdx.x) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  number = blockIdx.x - (low == 0 ? 0 : __ldg(launch.ends + low - 1));
  return launch.tasks[low];
}

/// Over each run of `lanes` lanes, a power of two.
__device__ __forceinline__ Magnitude largest_of_lanes(Magnitude own, int lanes) {
  for (int step = 1; step < lanes; step *= 2) own = max(own, __shfl_xor_sync(kAllLanes, own, step));
  return own;
}

__device__ __forceinline__ Magnitude largest_of_group(Magnitude own) {
  __shared__ Magnitude by_warp[kThreads / kWarp];
  own = largest_of_lanes(own, kWarp);
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
#pragma unroll
  for (const Magnitude other : by_warp) own = max(own, other);
  return own;
}

/// Where a thread's chunks are. Neighbouring threads have neighbouring chunks.
template <int kChunk, int kTeam>
struct Chunks {
  static constexpr int kCount = kValuesPerThread / kChunk;

  __device__ __forceinline__ Chunks(const TiledTask& tiled, std::uint32_t group)
      : bits(tiled.chunk_bits) {
    const std::uint32_t tile = group * (kThreads / kTeam) + threadIdx.x / kTeam;
    const auto across = static_cast<std::uint32_t>(tiled.tiles_across);
    tile_row = static_cast<int>(tile / across);
    tile_column = static_cast<int>(tile % across);
    top = tile_row * static_cast<int>(tiled.tile_rows);
    left = tile_column * static_cast<int>(tiled.tile_columns);
    bottom = min(top + static_cast<int>(tiled.tile_rows), static_cast<int>(tiled.task.rows));
    right = min(left + static_cast<int>(tiled.tile_columns), static_cast<int>(tiled.task.columns));
  }

  __device__ __forceinline__ int number(int j) const { return j * kTeam + threadIdx.x % kTeam; }
  __device__ __forceinline__ int row(int j) const { return top + (number(j) >> bits); }
  __device__ __forceinline__ int column(int j) const {
    return left + (number(j) & ((1 << bits) - 1)) * kChunk;
  }
  __device__ __forceinline__ bool live(int j) const { return row(j) < bottom && column(j) < right; }

  std::uint32_t bits;
  int tile_row, tile_column, top, left, bottom, right;
};

/// A copy of a Port in registers, with the narrow coordinates of the quick kernels.
struct QuickPort {
  __device__ __forceinline__ explicit QuickPort(const Port& port)
      : origin(port.at(0, 0)),
        down(port.down),
        across(port.across),
        top(static_cast<int>(port.top)),
        bottom(static_cast<int>(port.bottom)),
        left(static_cast<int>(port.left)),
        right(static_cast<int>(port.right)) {}

  __device__ __forceinline__ bool has(int row, int column) const {
    return row >= top && row < bottom && column >= left && column < right;
  }
  __device__ __forceinline__ std::byte* at(int row, int column) const {
    return origin + row * down + column * across;
  }
  /// For dense rows.
  __device__ __forceinline__ std::byte* at_byte(int row, std::int64_t byte) const {
    return origin + row * down + byte;
  }

  std::byte* origin;
  std::int64_t down, across;
  int top, bottom, left, right;
};

/// Finds the block of a value.
struct Grid {
  __device__ __forceinline__ explicit Grid(const TiledTask& tiled)
      : by_rows(tiled.by_block_rows),
        by_columns(tiled.by_block_columns),
        rows_before(static_cast<int>(tiled.task.rows_before)),
        columns_before(static_cast<int>(tiled.task.columns_before)) {}

  __device__ __forceinline__ int row_of(int row) const {
    return static_cast<int>(by_rows.into(row + rows_before));
  }
  __device__ __forceinline__ int column_of(int column) const {
    return static_cast<int>(by_columns.into(column + columns_before));
  }
  __device__ __forceinline__ std::byte* entry(const QuickPort& port, int row, int column) const {
    return port.at(row_of(row), column_of(column));
  }

  Divisor by_rows, by_columns;
  int rows_before, columns_before;
};

template <Element kElement, class Places>
__device__ __forceinline__ void load_values(const Task& task, const Places& chunks,
                                            Values<kElement> (&values)[Places::kCount]) {
  const QuickPort port(task.values);
#pragma unroll
  for (int j = 0; j < Places::kCount; ++j) {
    values[j].load(
        port.at_byte(chunks.row(j), std::int64_t{chunks.column(j)} * Values<kElement>::kBytesEach),
        chunks.live(j));
  }
}

template <Method kMethod, Element kElement>
__global__ __launch_bounds__(kThreads,
                             kElement >= Element::kFloat32 ? 2 : 3) void encode(Launch launch) {
  constexpr int kTeam = kMethod == Method::kWarps ? kWarp : kThreads;
  using Places = Chunks<kEncodeChunk, kTeam>;
  std::uint32_t group;
  const TiledTask& tiled = find_task(launch, group);
  const Task& task = tiled.task;
  const Places chunks(tiled, group);
  if (chunks.top >= chunks.bottom) return;
  Values<kElement> values[Places::kCount];
  load_values(task, chunks, values);

  const Rule rule = task.rule;
  const Port* const code_ports = launch.ports + task.first_port;
  const Port* const scale_ports = code_ports + task.num_code_ports;
  const Port* const end = scale_ports + task.num_scale_ports;
  const float global = task.global_scale();
  uint4 codes[Places::kCount];
  if constexpr (kMethod == Method::kLanes) {
    const int lanes = static_cast<int>(task.block_columns) / kEncodeChunk;
    const int block_bits = __ffs(static_cast<int>(task.block_columns)) - 1;
    float scales[Places::kCount];
#pragma unroll
    for (int j = 0; j < Places::kCount; ++j) {
      const BlockScale found = scale_of(rule, largest_of_lanes(values[j].largest(), lanes), global);
      scales[j] = found.scale;
      codes[j] = codes_of(rule, values[j], found.factor);
    }
    for (const Port* next = scale_ports; next != end && (threadIdx.x & (lanes - 1)) == 0; ++next) {
      const QuickPort port(*next);
#pragma unroll
      for (int j = 0; j < Places::kCount; ++j) {
        const int block = chunks.column(j) >> block_bits;
        if (port.has(chunks.row(j), block))
          store_scale(rule.scale_dtype, port.at(chunks.row(j), block), scales[j]);
      }
    }
  } else if constexpr (kMethod == Method::kMeasured) {
    const Grid grid(tiled);
    const QuickPort table(task.table);
#pragma unroll
    for (int j = 0; j < Places::kCount; ++j) {
      if (!chunks.live(j)) continue;
      const auto* largest =
          reinterpret_cast<const Magnitude*>(grid.entry(table, chunks.row(j), chunks.column(j)));
      codes[j] = codes_of(rule, values[j], scale_of(rule, __ldg(largest), 1).factor);
    }
  } else {
    Magnitude largest = 0;
#pragma unroll
    for (const auto& chunk : values) largest = max(largest, chunk.largest());
    largest = kTeam == kWarp ? largest_of_lanes(largest, kWarp) : largest_of_group(largest);
    const BlockScale found = scale_of(rule, largest, global);
#pragma unroll
    for (int j = 0; j < Places::kCount; ++j) codes[j] = codes_of(rule, values[j], found.factor);
    for (const Port* port = scale_ports + threadIdx.x % kTeam; port < end; port += kTeam) {
      if (port->has(chunks.tile_row, chunks.tile_column))
        store_scale(rule.scale_dtype, port->at(chunks.tile_row, chunks.tile_column), found.scale);
    }
  }

  for (const Port* next = code_ports; next != scale_ports; ++next) {
    const QuickPort port(*next);
#pragma unroll
    for (int j = 0; j < Places::kCount; ++j) {
      const int byte = rule.packed ? chunks.column(j) / 2 : chunks.column(j);
      if (!chunks.live(j) || !port.has(chunks.row(j), byte)) continue;
      std::byte* const to = port.at_byte(chunks.row(j), byte);
      if (rule.packed) {
        *reinterpret_cast<uint2*>(to) = {codes[j].x, codes[j].y};
      } else {
        *reinterpret_cast<uint4*>(to) = codes[j];
      }
    }
  }
}

template <Element kElement>
__global__ __launch_bounds__(kThreads) void measure(Launch launch) {
  using Places = Chunks<kEncodeChunk, kThreads>;
  std::uint32_t group;
  const TiledTask& tiled = find_task(launch, group);
  const Places chunks(tiled, group);
  Values<kElement> values[Places::kCount];
  load_values(tiled.task, chunks, values);

  const Grid grid(tiled);
  const QuickPort table(tiled.task.table);
  const auto entry = [&](int row, int column) {
    return reinterpret_cast<Magnitude*>(grid.entry(table, row, column));
  };
  if (Magnitude* const first = entry(chunks.top, chunks.left);
      first == entry(chunks.bottom - 1, chunks.right - 1)) {
    Magnitude largest = 0;
#pragma unroll
    for (const auto& chunk : values) largest = max(largest, chunk.largest());
    largest = largest_of_group(largest);
    if (threadIdx.x == 0) atomicMax(first, largest);
    return;
  }
#pragma unroll
  for (int j = 0; j < Places::kCount; ++j) {
    if (!chunks.live(j)) continue;
    Magnitude* const own = entry(chunks.row(j), chunks.column(j));
    const auto sharers = groups::labeled_partition(groups::coalesced_threads(),
                                                   reinterpret_cast<unsigned long long>(own));
    const Magnitude largest =
        groups::reduce(sharers, values[j].largest(), groups::greater<Magnitude>());
    if (sharers.thread_rank() == 0) atomicMax(own, largest);
  }
}

template <Element kElement, bool kPacked, DType kScale>
__device__ __forceinline__ void decode_tile(const TiledTask& tiled, std::uint32_t group,
                                            const Port* ports) {
  using Places = Chunks<kDecodeChunk, kThreads>;
  using Scale = std::conditional_t<kScale == DType::kFloat32, std::uint32_t, std::uint8_t>;
  // The tile is so narrow that a thread's chunks are in one column.
  const Places chunks(tiled, group);
  if (!chunks.live(0)) return;
  const int top = chunks.row(0);
  const int column = chunks.column(0);
  const int step = kThreads >> chunks.bits;
  const Grid grid(tiled);
  const QuickPort code_port(ports[0]);
  QuickPort scale_port(ports[1]);
  scale_port.origin = scale_port.at(0, grid.column_of(column));
  const std::byte* from = code_port.at_byte(top, kPacked ? column >> 1 : column);
  uint2 codes[Places::kCount];
  std::uint32_t scales[Places::kCount];
#pragma unroll
  for (int j = 0; j < Places::kCount; ++j, from += step * code_port.down) {
    const int row = top + j * step;
    if (row >= chunks.bottom) continue;
    if constexpr (kPacked) {
      codes[j].x = __ldg(reinterpret_cast<const std::uint32_t*>(from));
    } else {
      codes[j] = __ldg(reinterpret_cast<const uint2*>(from));
    }
    scales[j] = __ldg(reinterpret_cast<const Scale*>(scale_port.at(grid.row_of(row), 0)));
  }
  const float global = tiled.task.global_scale();
  const QuickPort value_port(tiled.task.values);
  std::byte* to = value_port.at_byte(top, std::int64_t{column} * Values<kElement>::kBytesEach);
#pragma unroll
  for (int j = 0; j < Places::kCount; ++j, to += step * value_port.down) {
    if (top + j * step >= chunks.bottom) continue;
    float scale = bits_as<float>(scales[j]);
    if constexpr (kScale == DType::kFloat8E8M0FNU) scale = from_e8m0(scales[j]);
    if constexpr (kScale == DType::kFloat8E4M3FN) {
      scale = global * __half2float(__nv_cvt_fp8_to_halfraw(static_cast<std::uint8_t>(scales[j]),
                                                            __NV_E4M3));
    }
    store_values<kElement, kPacked>(codes[j], scale, to);
  }
}

template <Element kElement>
__global__ __launch_bounds__(kThreads, 4) void decode(Launch launch) {
  std::uint32_t group;
  const TiledTask& tiled = find_task(launch, group);
  const Rule rule = tiled.task.rule;
  const Port* const ports = launch.ports + tiled.task.first_port;
  if (rule.scale_dtype == DType::kFloat32) {
    decode_tile<kElement, false, DType::kFloat32>(tiled, group, ports);
  } else if (rule.scale_dtype == DType::kFloat8E4M3FN) {
    decode_tile<kElement, true, DType::kFloat8E4M3FN>(tiled, group, ports);
  } else if (rule.packed) {
    decode_tile<kElement, true, DType::kFloat8E8M0FNU>(tiled, group, ports);
  } else {
    decode_tile<kElement, false, DType::kFloat8E8M0FNU>(tiled, group, ports);
  }
}

__device__ float read_value(const Task& task, std::int64_t row, std::int64_t column) {
  const float value = load_float(task.dtype, task.values.at(row, column));
  return task.rule.from_bfloat16 ? BFloat16::from(value).widen() : value;
}

/// Encodes the value or values of one byte.
__device__ void write_code(const Task& task, const Port* ports, std::int64_t row, std::int64_t byte,
                           float factor) {
  const auto at = [&](std::int64_t column) {
    return scaled(task.rule, read_value(task, row, column), factor);
  };
  const auto code = static_cast<std::byte>(task.rule.packed ? to_e2m1(at(2 * byte)) |
                                                                  to_e2m1(at(2 * byte + 1)) << 4U
                                                            : to_e4m3(at(byte)));
  for (const Port* port = ports; port != ports + task.num_code_ports; ++port) {
    if (port->has(row, byte)) *port->at(row, byte) = code;
  }
}

/// A warp reads a block twice; the second time it comes from the cache.
__device__ void encode_any(const TiledTask& tiled, const Port* ports, std::int64_t block) {
  const Task& task = tiled.task;
  const std::int64_t block_row = block / tiled.tiles_across;
  const std::int64_t block_column = block % tiled.tiles_across;
  const std::int64_t top = block_row * task.block_rows;
  const std::int64_t left = block_column * task.block_columns;
  if (top >= task.rows) return;
  // Whole blocks are small.
  const auto rows = static_cast<int>(min(task.block_rows, task.rows - top));
  const auto columns = static_cast<int>(min(task.block_columns, task.columns - left));
  const int lane = threadIdx.x % kWarp;
  Magnitude largest = 0;
  for (int i = lane; i < rows * columns; i += kWarp)
    largest = max(largest, magnitude_of(read_value(task, top + i / columns, left + i % columns)));
  const BlockScale found =
      scale_of(task.rule, largest_of_lanes(largest, kWarp), task.global_scale());
  for (std::uint32_t p = lane; p < task.num_scale_ports; p += kWarp) {
    const Port& port = ports[task.num_code_ports + p];
    if (port.has(block_row, block_column))
      store_scale(task.rule.scale_dtype, port.at(block_row, block_column), found.scale);
  }
  const int packing = task.rule.packed ? 2 : 1;
  const int bytes = columns / packing;
  for (int i = lane; i < rows * bytes; i += kWarp)
    write_code(task, ports, top + i / bytes, left / packing + i % bytes, found.factor);
}

__device__ void decode_one(const Task& task, const Port* ports, std::int64_t row,
                           std::int64_t column, float scale) {
  float value;
  if (task.rule.packed) {
    const std::int64_t nibble = column + task.columns_before % 2;
    value = from_e2m1(static_cast<std::uint32_t>(*ports->at(row, nibble / 2)) >> nibble % 2 * 4);
  } else {
    value = Float8E4M3FN{static_cast<std::uint8_t>(*ports->at(row, column))}.widen();
  }
  visit_float(task.dtype, [&](auto type) {
    *reinterpret_cast<decltype(type)*>(task.values.at(row, column)) =
        narrow<decltype(type)>(value * scale);
  });
}

__global__ __launch_bounds__(kThreads, 2) void work_any(Launch launch) {
  std::uint32_t group;
  const TiledTask tiled = find_task(launch, group);
  const Task& task = tiled.task;
  const Port* const ports = launch.ports + task.first_port;
  if (task.work == Work::kEncode)
    return encode_any(tiled, ports, std::int64_t{group} * (kThreads / kWarp) + threadIdx.x / kWarp);

  const std::int64_t top = group / tiled.tiles_across * tiled.tile_rows;
  const std::int64_t column = group % tiled.tiles_across * tiled.tile_columns + threadIdx.x;
  if (column >= task.columns) return;
  const std::int64_t block_column = task.block_column(column);
  const float global = task.work == Work::kDecode ? task.global_scale() : 1;
  for (std::int64_t row = top; row < min(top + tiled.tile_rows, task.rows); ++row) {
    const std::int64_t block_row = task.block_row(row);
    if (task.work == Work::kDecode) {
      decode_one(task, ports, row, column,
                 global * load_float(task.rule.scale_dtype, ports[1].at(block_row, block_column)));
    } else if (task.work == Work::kEncodeMeasured) {
      write_code(task, ports, row, column,
                 scale_of(task.rule, task.measured(block_row, block_column), 1).factor);
    } else if (task.work == Work::kMeasure) {
      // An entry only grows, so a stale reading of it costs no more than a needless update.
      const Magnitude own = magnitude_of(read_value(task, row, column));
      Magnitude& entry = task.measured(block_row, block_column);
      if (own > __ldcg(&entry)) atomicMax(&entry, own);
    } else {
      work_on_table(task, ports, row, column);
    }
  }
}

template <Element kElement>
const void* kernel_for(Method method) {
  using Function = void (*)(Launch);
  constexpr Element kWritten =
      kElement == Element::kFloat32ViaBFloat16 ? Element::kFloat32 : kElement;
  constexpr Function kKernels[] = {work_any,
                                   encode<Method::kLanes, kElement>,
                                   encode<Method::kWarps, kElement>,
                                   encode<Method::kGroup, kElement>,
                                   encode<Method::kMeasured, kElement>,
                                   measure<kElement>,
                                   decode<kWritten>};
  return reinterpret_cast<const void*>(kKernels[static_cast<int>(method)]);
}

}  // namespace

const void* kernel_for(Method method, Element element) {
  switch (element) {
    case Element::kBFloat16:
      return kernel_for<Element::kBFloat16>(method);
    case Element::kFloat16:
      return kernel_for<Element::kFloat16>(method);
    case Element::kFloat32:
      return kernel_for<Element::kFloat32>(method);
    default:
      return kernel_for<Element::kFloat32ViaBFloat16>(method);
  }
}

}  // namespace shardmesh::quantize
