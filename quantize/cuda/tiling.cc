#include "shardmesh/quantize/cuda/tiling.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <span>

#include "shardmesh/core/shape.h"

namespace shardmesh::quantize {
namespace {

constexpr std::int64_t kValuesPerTile = std::int64_t{kThreads} * kValuesPerThread;
constexpr std::int64_t kLargestSide = 1 << 30;
constexpr std::int64_t kRowsOfAnyTile = 16;

std::optional<Element> element_of(const Task& task) {
  const bool rounds = task.rule.from_bfloat16 && task.work != Work::kDecode;
  if (task.dtype == DType::kBFloat16) return Element::kBFloat16;
  if (task.dtype == DType::kFloat16 && !rounds) return Element::kFloat16;
  if (task.dtype != DType::kFloat32) return std::nullopt;
  return rounds ? Element::kFloat32ViaBFloat16 : Element::kFloat32;
}

/// Whether its rows are dense, and made of whole chunks that `alignment` divides the address of.
bool has_chunks(const Port& port, std::int64_t element, std::int64_t chunk,
                std::int64_t alignment) {
  return port.across == element && port.left % chunk == 0 && port.right % chunk == 0 &&
         reinterpret_cast<std::uintptr_t>(port.data) % alignment == 0 && port.down % alignment == 0;
}

bool has_chunks(const Task& task, const Port* ports, std::int64_t chunk) {
  const std::int64_t bytes = task.rule.packed ? chunk / 2 : chunk;
  const bool in_one_block = task.block_column(task.columns - 1) == 0;
  return task.rows + task.rows_before < kLargestSide &&
         task.columns + task.columns_before < kLargestSide &&
         (task.columns_before % chunk == 0 || (in_one_block && !task.rule.packed)) &&
         (task.block_columns % chunk == 0 || in_one_block) &&
         has_chunks(task.values, size_of(task.dtype), chunk, 16) &&
         std::all_of(ports, ports + task.num_code_ports,
                     [&](const Port& port) { return has_chunks(port, 1, bytes, bytes); });
}

std::uint32_t bits_for(std::int64_t count) {
  return std::bit_width(static_cast<std::uint64_t>(count - 1));
}

/// Gives the tiles the widest shape that needs about the fewest of them.
void tile_freely(TiledTask& tiled, std::int64_t chunk, std::uint32_t least_bits,
                 std::int64_t widest = kValuesPerTile) {
  const Task& task = tiled.task;
  std::int64_t fewest = INT64_MAX;
  for (std::uint32_t bits = least_bits; chunk << bits <= widest; ++bits) {
    const std::int64_t columns = chunk << bits;
    const std::int64_t count =
        ceil_div(task.columns, columns) * ceil_div(task.rows, kValuesPerTile / columns);
    if (count - count / 16 > fewest) continue;
    fewest = std::min(fewest, count);
    tiled.chunk_bits = bits;
    tiled.tile_columns = columns;
    tiled.tile_rows = kValuesPerTile / columns;
  }
}

void choose_method(TiledTask& tiled, const Port* ports) {
  const Task& task = tiled.task;
  const std::optional<Element> element = element_of(task);
  const std::int64_t chunk = task.work == Work::kDecode ? kDecodeChunk : kEncodeChunk;
  if (!has_values(task.work) || !element || !has_chunks(task, ports, chunk)) return;
  const std::uint32_t block_bits = bits_for(ceil_div(task.block_columns, chunk));
  const std::int64_t padded = task.block_rows * (chunk << block_bits);
  if (task.work == Work::kDecode) {
    if (task.rule.scale_dtype == DType::kBFloat16 || task.rule.scale_dtype == DType::kFloat16)
      return;
    tiled.method = Method::kDecode;
    tile_freely(tiled, chunk, 2, kThreads * chunk);
  } else if (task.work != Work::kEncode) {
    tiled.method = task.work == Work::kMeasure ? Method::kMeasure : Method::kMeasured;
    tile_freely(tiled, chunk, 2);
  } else if (padded == task.block_columns && padded <= kWarp * chunk) {
    tiled.method = Method::kLanes;
    tile_freely(tiled, chunk, std::max(block_bits, 2U));
  } else if (padded <= kValuesPerTile) {
    tiled.method =
        padded <= std::int64_t{kWarp} * kValuesPerThread ? Method::kWarps : Method::kGroup;
    tiled.chunk_bits = block_bits;
  } else {
    return;
  }
  tiled.element = *element;
}

}  // namespace

Divisor Divisor::of(std::int64_t divisor) {
  const auto by = static_cast<std::uint64_t>(std::min(divisor, kLargestSide));
  const std::uint32_t shift = std::bit_width(by - 1);
  return {static_cast<std::uint32_t>((((std::uint64_t{1} << shift) - by) << 32U) / by + 1), shift};
}

std::int64_t TiledTask::num_groups() const {
  const std::int64_t tiles = ceil_div(task.rows, tile_rows) * tiles_across;
  const bool by_warp =
      method == Method::kWarps || (method == Method::kAny && task.work == Work::kEncode);
  return by_warp ? ceil_div(tiles, kThreads / kWarp) : tiles;
}

TiledTask tile(const Task& task, const Port* ports) {
  const bool by_block = task.work == Work::kEncode;
  TiledTask tiled{.task = task,
                  .method = Method::kAny,
                  .tile_rows = by_block ? task.block_rows : kRowsOfAnyTile,
                  .tile_columns = by_block ? task.block_columns : kThreads,
                  .by_block_rows = Divisor::of(task.block_rows),
                  .by_block_columns = Divisor::of(task.block_columns)};
  choose_method(tiled, ports);
  tiled.tiles_across = ceil_div(task.columns, tiled.tile_columns);
  return tiled;
}

}  // namespace shardmesh::quantize
