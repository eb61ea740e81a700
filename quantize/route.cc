#include "shardmesh/quantize/route.h"

#include <algorithm>

#include "shardmesh/core/fail.h"

namespace shardmesh::quantize {
namespace {

/// The GPU holds a block of this many elements in the registers of one group of threads.
constexpr std::int64_t kLargestWholeBlock = 128 * 128;
/// The magnitudes of smaller blocks would be a fair part of the values themselves.
constexpr std::int64_t kSmallestMeasuredBlock = 256;
/// Past this share of wide work, a second pass over the source costs less than the wide bytes.
constexpr std::int64_t kWideShare = 4;

Stack bytes_stack(const Blocks& blocks, const QuantizedFormat& format) {
  Stack stack = blocks.values();
  stack.columns /= format.packing();
  return stack;
}

/// `regions` go from the plain tensor's elements to the quantised one's.
std::optional<Plots> plots_of(const Operand& tensor, const Share& share, const Regions& regions,
                              const Stack& stack) {
  if (share.fill || !tensor.layout.partial().axes.empty()) return std::nullopt;
  return Plots::find(tensor, regions, stack);
}

void check_whole(std::string_view operation, const Rects& rects, const Blocks& blocks,
                 std::string_view advice) {
  Rects touched;
  for (const Rect& rect : rects) touched.push_back(blocks.outer(rect));
  const Rects missing = subtract(touched, rects);
  if (missing.empty()) return;
  fail(
      "{}: the destination leaves out row {}, column {} of a quantised tensor, but has other "
      "values "
      "with the same scale; {}",
      operation, missing[0].rows.start % blocks.rows.size(), missing[0].columns.start, advice);
}

}  // namespace

Rects rects_of(const Regions& regions, const Stack& stack) {
  std::vector<MappedRect> mapped;
  for (const Region& region : regions) {
    Region own = region.reversed().with_itself();
    own.simplify();
    append_rects(own, stack, INT64_MAX, mapped);
  }
  Rects rects;
  for (const MappedRect& one : mapped) rects.push_back(one.rect);
  return subtract(rects, {});
}

void check_whole_blocks(std::string_view operation, const Rects& rects, const Coded& coded) {
  const QuantizedFormat& format = coded.format;
  check_whole(operation, rects, Blocks(coded.shape, format.block, format.segments),
              fmt::format("write whole blocks of block={} in one call, or name the fused parts in "
                          "segments=",
                          block_to_string(format.block)));
  if (format.has_global_scale()) {
    check_whole(operation, rects, Blocks(coded.shape, kByTensor),
                "nvfp4 has a scale for each matrix, so write all of a matrix in one call");
  }
}

Route::Route(const ConversionInputs& inputs, const Job& job)
    : job(job),
      blocks(job.coded.shape, job.coded.format.block, job.coded.format.segments),
      codes(inputs.operands[job.coded.codes], bytes_stack(blocks, job.coded.format)),
      scales(inputs.operands[job.coded.scales], blocks.scales()) {
  if (job.coded.format.has_global_scale())
    global_scales.emplace(inputs.operands[job.coded.global_scale], Stack{blocks.matrices, 1, 1});
  job.quantizes ? route_quantizing(inputs) : route_dequantizing(inputs);
}

Rect Route::values_in(Rect bytes) const {
  const int packing = job.coded.format.packing();
  return {bytes.rows, {bytes.columns.start * packing, bytes.columns.stop * packing}};
}

Rect Route::bytes_of(Rect values) const {
  const int packing = job.coded.format.packing();
  return {values.rows, {values.columns.start / packing, ceil_div(values.columns.stop, packing)}};
}

void Route::route_quantizing(const ConversionInputs& inputs) {
  Regions all;
  for (const Share& share : job.shares) {
    all.insert(all.end(), share.regions.begin(), share.regions.end());
    wide_shares.push_back(&share);
    if (auto plots = plots_of(inputs.operands[share.tensor], share, share.regions, blocks.values()))
      narrow.push_back({share.tensor, std::move(*plots)});
  }
  written = rects_of(all, blocks.values());
  check_whole_blocks(inputs.operation, written, job.coded);

  Rects whole;
  for (const Narrow& share : narrow) {
    for (const Plot& plot : share.plots.all()) whole.push_back(blocks.inner(plot.rect));
  }
  wide = subtract(written, whole);

  // One table gathers the magnitudes, so one mesh must do all of the measuring.
  const bool one_mesh =
      narrow.size() == job.shares.size() && std::ranges::all_of(narrow, [&](const Narrow& share) {
        return inputs.operands[share.tensor].layout.mesh() ==
               inputs.operands[narrow[0].tensor].layout.mesh();
      });
  const QuantizedFormat& format = job.coded.format;
  if (format.has_global_scale()) {
    gauge.emplace(job.coded.shape, kByTensor);
  } else if (blocks.largest() > kLargestWholeBlock ||
             (one_mesh && blocks.largest() >= kSmallestMeasuredBlock &&
              area_of(wide) > area_of(written) / kWideShare)) {
    gauge = blocks;
    wide.clear();
  }
  if (gauge && !one_mesh) {
    narrow.clear();
    wide = written;
  }
}

void Route::route_dequantizing(const ConversionInputs& inputs) {
  const Stack stack = blocks.values();
  for (const Share& share : job.shares) {
    Regions back;
    for (const Region& region : share.regions) back.push_back(region.reversed());
    if (auto plots = plots_of(inputs.operands[share.tensor], share, back, stack)) {
      narrow.push_back({share.tensor, std::move(*plots)});
      continue;
    }
    wide_shares.push_back(&share);
    // All of the rows that it reads, which may be more than it needs.
    for (const Region& region : share.regions) {
      const Range reach = region.from_reach();
      wide.push_back(
          {{reach.start / stack.columns, ceil_div(reach.stop, stack.columns)}, {0, stack.columns}});
    }
  }
  wide = subtract(wide, {});
}

}  // namespace shardmesh::quantize
