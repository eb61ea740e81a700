#include "shardmesh/device/halo.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/device/creation.h"
#include "shardmesh/device/tensor/aliases.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/plan/mosaic.h"

namespace shardmesh {
namespace {

constexpr std::string_view kHalo = "Halo";

/// Runs from the indices of one dimension to those of its pieces with their rims, end to end.
struct Line {
  Regions inside;
  Regions rims;
  Dims sizes;  // Of the pieces.
  std::int64_t total = 0;
};

/// Appends the runs that bring the indices `wanted`, which may lie past the ends, to `to` and on.
void add_rim(Range wanted, std::int64_t to, std::int64_t size, bool periodic, Regions& out) {
  const Range taken = periodic && size > 0 ? wanted : intersect(wanted, {0, size});
  for (std::int64_t at = taken.start; at < taken.stop;) {
    const std::int64_t from = (at % size + size) % size;
    const std::int64_t count = std::min(taken.stop - at, size - from);
    if (std::ssize(out) == limits::kViewBoxes) {
      fail("{}: a rim of width {} wraps around a dimension of size {} too often", kHalo,
           wanted.size(), size);
    }
    out.push_back(Region::run(from, to + at - wanted.start, count));
    at += count;
  }
}

Line trace(const Layout& layout, std::int64_t dim, std::int64_t size, std::int64_t width,
           bool periodic) {
  const Split& split = layout.split(dim);
  const Partition partition(layout.mesh(), split, size);
  if (width < 0 || width > limits::kTensorBytes / partition.num_pieces()) {
    fail("{}: dimension {} has width {}; give the elements of its rim, 0 or more", kHalo, dim,
         width);
  }
  Line line;
  std::array<Regions, 2> rims;
  Range held;
  for (std::int64_t piece = 0; piece < partition.num_pieces(); ++piece) {
    const std::vector<Range> ranges = partition.ranges(piece);
    if (ranges.size() > 1 && width > 0) {
      fail(
          "{}: layout {} gives a device {} ranges of dimension {}, but a rim surrounds one; use a "
          "plain "
          "split there, or the width 0",
          kHalo, layout.summary(), ranges.size(), dim);
    }
    held = ranges.empty() ? Range{held.stop, held.stop} : ranges[0];
    add_rim({held.start - width, held.start}, line.total, size, periodic, rims[0]);
    const std::int64_t start = std::exchange(line.total, line.total + width);
    for (const Range range : ranges) {
      line.inside.push_back(Region::run(range.start, line.total, range.size()));
      line.total += range.size();
    }
    add_rim({held.stop, held.stop + width}, line.total, size, periodic, rims[1]);
    line.total += width;
    line.sizes.push_back(line.total - start);
  }
  line.inside = fold(line.inside);
  for (const Regions& side : rims) std::ranges::move(fold(side), std::back_inserter(line.rims));
  return line;
}

}  // namespace

struct Halo::Geometry {
  Geometry(const Dims& shape, DType dtype, const Layout& layout, const Dims& widths,
           const std::vector<bool>& periodic)
      : shape(shape), layout(layout), widths(widths) {
    check_shape(kHalo, shape, dtype);
    layout.check_shape(kHalo, shape);
    Session::current()->bind(kHalo, layout.mesh());
    if (widths.size() != shape.size() || (!periodic.empty() && periodic.size() != shape.size())) {
      fail("{}: shape {} has {} widths and {} entries of periodic; give one for each dimension",
           kHalo, to_string(shape), widths.size(), periodic.size());
    }
    std::vector<Split> splits = layout.splits();
    for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
      const Line& line = lines.emplace_back(
          trace(layout, d, shape[d], widths[d], !periodic.empty() && periodic[d]));
      padded_shape.push_back(line.total);
      if (!layout.split(d).axes.empty()) splits[d] = {.axes = splits[d].axes, .sizes = line.sizes};
    }
    check_shape(kHalo, padded_shape, dtype);
    padded_layout = Layout(std::move(splits), layout.mesh(), layout.partial(), layout.type());
  }

  DTensor interior_of(const DTensor& padded) const {
    return alias(padded, shape, layout, [&](std::size_t /*c*/, TensorForm& form) {
      std::int64_t start = 0;
      for (std::size_t d = 0; d < widths.size(); ++d) {
        form.shape[d] -= 2 * widths[d];
        start += widths[d] * form.strides[d];
      }
      return start;
    });
  }

  /// The rim of each dimension spans the inside of those before it, and all of those after it.
  Regions rims() const {
    std::vector<Regions> dims;
    for (const Line& line : lines) {
      Regions& all = dims.emplace_back(line.inside);
      all.insert(all.end(), line.rims.begin(), line.rims.end());
    }
    Regions regions;
    for (std::size_t d = 0; d < lines.size(); ++d) {
      dims[d] = lines[d].rims;
      std::ranges::move(combine(dims, dense_strides(shape), dense_strides(padded_shape)),
                        std::back_inserter(regions));
      dims[d] = lines[d].inside;
    }
    return regions;
  }

  /// Both ends list the elements of all the rims, in one row.
  Transfer plan(const DTensor& interior, const DTensor& padded, Device& device) const {
    std::vector<Mosaic::Patch> reads;
    std::vector<Mosaic::Patch> writes;
    std::int64_t total = 0;
    for (const Region& rim : rims()) {
      reads.push_back({rim.to_dense(total)});
      writes.push_back({rim.reversed().to_dense(total)});
      total += rim.num_elements();
    }
    return {{View({interior}, {{total}, std::move(reads)})},
            {View({padded}, {{total}, std::move(writes)})},
            {},
            device};
  }

  Dims shape;
  Layout layout;
  Dims widths;
  std::vector<Line> lines;
  Dims padded_shape;
  Layout padded_layout;
};

Halo::Halo(const Dims& shape, DType dtype, const Layout& layout, const Dims& widths,
           const std::vector<bool>& periodic, const Streams& streams, Device& device)
    : Halo(Geometry(shape, dtype, layout, widths, periodic), dtype, streams, device) {}

Halo::Halo(const Geometry& geometry, DType dtype, const Streams& streams, Device& device)
    : padded_(zeros(geometry.padded_shape, dtype, geometry.padded_layout, streams, device)),
      interior_(geometry.interior_of(padded_)),
      transfer_(geometry.plan(interior_, padded_, device)) {}

}  // namespace shardmesh
