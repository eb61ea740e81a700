#include "shardmesh/quantize/recode.h"

#include <algorithm>
#include <set>

#include "shardmesh/core/fail.h"
#include "shardmesh/quantize/route.h"

namespace shardmesh::quantize {
namespace {

constexpr std::string_view kWayOut = "dequantise the source first, with a dtype, and quantise that";

/// Maps the blocks of one quantised tensor onto those of another.
class Recoder {
 public:
  Recoder(std::string_view operation, const Coded& from, const Coded& to)
      : operation_(operation),
        from_(from),
        to_(to),
        source_(from.shape, from.format.block, from.format.segments),
        target_(to.shape, to.format.block, to.format.segments) {}

  void add(const Region& region) {
    const Stack stack = source_.values();
    Regions spaced;  // From the destination's values to the spaced offsets of the source's.
    compose(region.reversed(), spacing_of(stack), spaced);
    std::vector<MappedRect> rects;
    for (const Region& part : spaced)
      append_rects(part.reversed(), target_.values(), INT64_MAX, rects);
    for (const auto& [rect, site] : rects) {
      for (const Rect& part : target_.cut_at_parts(rect)) add(part, site.of(part, rect));
    }
  }

  void finish(std::vector<Shipment>& shipments) {
    shipments.push_back({from_.codes, to_.codes, {}, fold(codes_)});
    shipments.push_back({from_.scales, to_.scales, {}, fold(scales_)});
    Regions global;
    for (const auto& [to, from] : matrices_) global.push_back(Region::run(from, to, 1));
    if (to_.format.has_global_scale())
      shipments.push_back({from_.global_scale, to_.global_scale, {}, fold(global)});
  }

  /// Pairs of a matrix of the destination and one of the source.
  const std::set<std::pair<std::int64_t, std::int64_t>>& matrices() const { return matrices_; }

 private:
  [[noreturn]] void refuse(const Rect& rect) const {
    fail(
        "{}: the destination's block at row {}, column {} is not a rectangle within one block of "
        "the "
        "source, so no scale fits it; line the blocks up, or {}",
        operation_, rect.rows.start % target_.rows.size(), rect.columns.start, kWayOut);
  }

  void add(const Rect& rect, const Site& site) {
    const Stack stack = source_.values();
    const std::int64_t pitch = 2 * stack.columns;
    const std::int64_t matrix = site.first / pitch / (2 * stack.rows);
    const std::int64_t row = matrix * stack.rows + site.first / pitch % (2 * stack.rows);
    const std::int64_t column = site.first % pitch;
    const int packing = to_.format.packing();
    if (target_.inner(rect) != rect || column % packing != 0) refuse(rect);

    Region codes = region_of(rect, target_.values()).with_itself();
    codes.from = row * stack.columns + column;
    Region scales = region_of(target_.over(rect), target_.scales()).with_itself();
    scales.from = source_.rows.block_at(row) * source_.columns.num_blocks() +
                  source_.columns.block_at(column);
    for (std::size_t side = 0; side < 2; ++side) {
      const std::int64_t size = codes.axes[side].size;
      const std::int64_t step = side == 0 ? site.down : site.across;
      const Ruler& own = side == 0 ? target_.rows : target_.columns;
      const bool down = step == pitch;
      const Ruler& ruler = down ? source_.rows : source_.columns;
      const Range read{down ? row : column, (down ? row : column) + size};
      if (size == 1) continue;
      const bool adjacent = (step == 1 || down) && (packing == 1 || down == (side == 0));
      if (!adjacent) return add_halves(rect, site, side);
      codes.axes[side].from = down ? stack.columns : 1;
      const bool shared = ruler.blocks_over(read).size() == 1;
      const bool alike = ruler.longest() == own.longest() && ruler.is_edge(read.start) &&
                         read.stop <= ruler.end_of_part(read.start);
      if (!shared && !alike) return add_halves(rect, site, side);
      scales.axes[side].from = shared ? 0 : down ? source_.columns.num_blocks() : 1;
    }
    codes = {codes.from / packing,
             codes.to / packing,
             {{codes.axes[0].size, codes.axes[0].from / packing, codes.axes[0].to / packing},
              {codes.axes[1].size / packing, codes.axes[1].from, 1}}};
    codes_.push_back(std::move(codes));
    scales_.push_back(std::move(scales));
    matrices_.emplace(rect.rows.start / target_.rows.size(), matrix);
  }

  /// Where the blocks of the two do not keep step, each block may still fit on its own.
  void add_halves(const Rect& rect, const Site& site, std::size_t side) {
    const Ruler& ruler = side == 0 ? target_.rows : target_.columns;
    Range Rect::*const along = side == 0 ? &Rect::rows : &Rect::columns;
    const Range blocks = ruler.blocks_over(rect.*along);
    if (blocks.size() == 1) refuse(rect);
    Rect first = rect;
    Rect second = rect;
    (first.*along).stop = (second.*along).start = ruler.start_of(blocks.start + blocks.size() / 2);
    for (const Rect& half : {first, second}) add(half, site.of(half, rect));
  }

  std::string_view operation_;
  const Coded& from_;
  const Coded& to_;
  Blocks source_;
  Blocks target_;
  Regions codes_;
  Regions scales_;
  std::set<std::pair<std::int64_t, std::int64_t>> matrices_;
};

void check_formats(std::string_view operation, const QuantizedFormat& from,
                   const QuantizedFormat& to) {
  if (from.kind == to.kind && from.scale_dtype == to.scale_dtype &&
      (from.power_of_two || !to.power_of_two))
    return;
  fail("{}: the source is {} and the destination {}, but codes only move unchanged; {}", operation,
       from.to_string(), to.to_string(), kWayOut);
}

bool is_plain_copy(std::span<const Operand> operands, const CodedShare& share, const Coded& to) {
  const Coded& from = share.from;
  if (share.regions.size() != 1 || from.shape != to.shape || from.format.block != to.format.block ||
      from.format.segments != to.format.segments ||
      operands[from.scales].shape != operands[to.scales].shape ||
      (to.format.has_global_scale() &&
       operands[from.global_scale].shape != operands[to.global_scale].shape)) {
    return false;
  }
  Region given = share.regions[0];
  Region whole = Region::run(0, 0, num_elements(to.shape));
  given.simplify();
  whole.simplify();
  return given == whole;
}

}  // namespace

std::vector<Shipment> plan_recoding(std::string_view operation, std::span<const Operand> operands,
                                    std::span<const CodedShare> shares, const Coded& to) {
  for (const CodedShare& share : shares) check_formats(operation, share.from.format, to.format);
  std::vector<Shipment> shipments;
  if (const Coded& from = shares[0].from; is_plain_copy(operands, shares[0], to)) {
    shipments = {{from.codes, to.codes}, {from.scales, to.scales}};
    if (to.format.has_global_scale()) shipments.push_back({from.global_scale, to.global_scale});
    return shipments;
  }
  Regions written;
  std::set<std::int64_t> matrices;
  for (const CodedShare& share : shares) {
    Recoder recoder(operation, share.from, to);
    for (const Region& region : share.regions) recoder.add(written.emplace_back(region));
    recoder.finish(shipments);
    for (const auto& [matrix, from] : recoder.matrices()) {
      if (matrices.insert(matrix).second || !to.format.has_global_scale()) continue;
      fail("{}: a matrix of nvfp4 has one global scale, so it cannot take codes from several; {}",
           operation, kWayOut);
    }
  }
  check_whole_blocks(operation, rects_of(written, Blocks(to.shape, kByTensor).values()), to);
  return shipments;
}

}  // namespace shardmesh::quantize
