#include "shardmesh/quantize/plane_layouts.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "shardmesh/core/fail.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/quantize/blocks.h"

namespace shardmesh::quantize {
namespace {

using Holdings = std::vector<std::vector<Range>>;  // Each piece's ascending ranges.

Holdings holdings_of(const Mesh& mesh, const Split& split, std::int64_t size) {
  const Partition partition(mesh, split, size);
  Holdings holdings;
  for (std::int64_t piece = 0; piece < partition.num_pieces(); ++piece)
    holdings.push_back(partition.ranges(piece));
  return holdings;
}

/// The blocks that each piece touches.
Holdings blocks_of(const Holdings& holdings, const Ruler& ruler) {
  Holdings blocks(holdings.size());
  for (std::size_t piece = 0; piece < holdings.size(); ++piece) {
    std::vector<Range>& own = blocks[piece];
    for (const Range range : holdings[piece]) {
      const Range over = ruler.blocks_over(range);
      if (own.empty() || own.back().stop < over.start) own.push_back(over);
      own.back().stop = over.stop;
    }
  }
  return blocks;
}

std::optional<std::int64_t> first_cut_block(const Holdings& holdings, const Ruler& ruler) {
  std::optional<std::int64_t> first;
  for (const std::vector<Range>& ranges : holdings) {
    for (const Range range : ranges) {
      if (!ruler.is_edge(range.start)) first = std::min(range.start, first.value_or(range.start));
    }
  }
  return first;
}

/// The plainest split that gives each piece `wanted`: the first of `guesses` that does, or else
/// one that lists sizes or ranges. Those need `wanted` to be disjoint.
std::optional<Split> split_for(const Mesh& mesh, std::int64_t size, const Holdings& wanted,
                               std::vector<Split> guesses, bool disjoint) {
  const std::vector<std::string> axes = guesses[0].axes;
  if (disjoint) {
    Dims& sizes = guesses.emplace_back(Split{.axes = axes}).sizes;
    for (const std::vector<Range>& ranges : wanted) {
      sizes.push_back(0);
      for (const Range range : ranges) sizes.back() += range.size();
    }
  }
  for (const Split& guess : guesses) {
    if (guess.fixed_size().value_or(size) == size && holdings_of(mesh, guess, size) == wanted)
      return guess;
  }
  if (!disjoint) return std::nullopt;
  return Split{.axes = axes, .ranges = wanted};
}

/// Splits like `split` for a dimension that has one index for each of the ruler's blocks.
std::vector<Split> guesses_for(const Split& split, const Ruler& ruler) {
  const auto shrink = [&](std::int64_t block) {
    return std::max<std::int64_t>(block / ruler.longest(), 1);
  };
  Split like{split.axes, split.rule, {}, shrink(split.block), {}, split.repeat};
  for (const std::int64_t block : split.blocks) like.blocks.push_back(shrink(block));
  std::int64_t start = 0;
  for (const std::int64_t part : split.segments) {
    like.segments.push_back(part == 0 ? 0 : ruler.blocks_over({start, start + part}).size());
    start += part;
  }
  std::vector<Split> guesses = {like};
  if (like.rule != SplitRule::kCyclic && like.rule != SplitRule::kZigzag)
    guesses.emplace_back(like).repeat = true;
  return guesses;
}

/// Names a layout, and for fp8 a block, that would fit.
[[noreturn]] void refuse_cut(std::string_view operation, std::size_t dim, std::size_t side,
                             const Split& split, const Holdings& holdings, const Ruler& ruler,
                             std::optional<BlockShape> block) {
  Split fitting{.axes = split.axes, .block = ruler.longest(), .segments = split.segments};
  std::string other;
  if (block) {
    std::int64_t fits = ruler.longest();
    for (const std::vector<Range>& ranges : holdings) {
      for (const Range range : ranges)
        fits = std::gcd(fits, range.start - ruler.outer(range).start);
    }
    (*block)[side] = fits;
    other = fmt::format(", or quantise with block={}", block_to_string(*block));
  }
  fail(
      "{}: dimension {} is cut at {}, inside a block of {}, so a device would lack the scale of "
      "some "
      "of its codes; split it as \"{}\"{}",
      operation, dim, first_cut_block(holdings, ruler).value_or(0), ruler.longest(),
      fitting.to_string(), other);
}

Layout with_splits(const Layout& like, std::vector<Split> splits) {
  return like.is_single_device() ? like : Layout(std::move(splits), like.mesh());
}

std::vector<Split> splits_of(const Layout& layout, std::size_t rank) {
  std::vector<Split> splits;
  splits.reserve(rank);
  for (std::size_t d = 0; d < rank; ++d) splits.push_back(layout.split(static_cast<int>(d)));
  return splits;
}

bool covers(const std::vector<Range>& held, const std::vector<Range>& needed) {
  return std::ranges::all_of(needed, [&](Range range) {
    const auto found = std::ranges::lower_bound(held, range.stop, {}, &Range::stop);
    return found != held.end() && found->start <= range.start;
  });
}

}  // namespace

FusedParts fused_parts_of(const Layout& layout, std::size_t rank) {
  if (rank < 2) return {};
  const int last = static_cast<int>(rank) - 1;
  return {layout.split(last - 1).segments, layout.split(last).segments};
}

PlaneLayouts plane_layouts(std::string_view operation, const Dims& shape, const Layout& layout,
                           const QuantizedFormat& format) {
  if (!layout.partial().axes.empty()) {
    fail("{}: layout {} is partial, but codes cannot be summed; give a layout that is not",
         operation, layout.summary());
  }
  const Mesh& mesh = layout.mesh();
  const Blocks blocks(shape, format.block, format.segments);
  const bool may_share = format.kind == QuantizedKind::kFp8;
  const std::vector<Split> splits = splits_of(layout, shape.size());
  std::vector<Split> codes = splits;
  std::vector<Split> scales = splits;
  for (std::size_t side = 0; side < 2; ++side) {
    const std::size_t dim = shape.size() - 2 + side;
    const Split& split = splits[dim];
    const Ruler& ruler = side == 0 ? blocks.rows : blocks.columns;
    if (split.axes.empty()) {
      scales[dim] = {};
      if (side == 1 && format.packing() > 1) codes[dim] = {};
      continue;
    }
    const Holdings holdings = holdings_of(mesh, split, shape[dim]);
    const bool whole = !first_cut_block(holdings, ruler);
    const auto shrunk = [&](const Ruler& by) {
      return split_for(mesh, by.num_blocks(), blocks_of(holdings, by), guesses_for(split, by),
                       whole && !split.repeat);
    };
    std::optional<Split> found;
    if (whole || may_share) found = shrunk(ruler);
    if (may_share && ruler.has_one_block_per_part() && (!whole || !found)) found = Split{};
    std::optional<Split> packed = split;
    if (found && side == 1 && format.packing() > 1) packed = shrunk(Ruler(shape[dim], 2));
    if (!found || !packed) {
      refuse_cut(operation, dim, side, split, holdings, ruler,
                 may_share ? std::optional(format.block) : std::nullopt);
    }
    scales[dim] = *found;
    codes[dim] = *packed;
  }
  return {with_splits(layout, codes), with_splits(layout, scales),
          with_splits(layout, {splits.begin(), splits.end() - 2})};
}

Layout layout_of_values(const Dims& shape, const Layout& codes, const QuantizedFormat& format) {
  if (format.packing() == 1) return codes;
  std::vector<Split> splits = splits_of(codes, shape.size());
  Split& split = splits.back();
  if (split.sizes.empty() && split.ranges.empty() && split.blocks.empty() && !split.axes.empty())
    split.block *= 2;
  for (Dims* sizes : {&split.sizes, &split.segments, &split.blocks}) {
    for (std::int64_t& size : *sizes) size *= 2;
  }
  for (std::vector<Range>& ranges : split.ranges) {
    for (Range& range : ranges) range = {range.start * 2, range.stop * 2};
  }
  return with_splits(codes, std::move(splits));
}

void check_scales(std::string_view operation, const Dims& shape, const Layout& layout,
                  const BlockShape& block, const FusedParts& parts, const GivenScales& scales) {
  const Mesh& mesh = layout.mesh();
  if (scales.layout.mesh() != mesh || !scales.layout.partial().axes.empty()) {
    fail("{}: the {} have layout {}; give one that is not partial, on the codes' mesh {}",
         operation, scales.noun, scales.layout.summary(), mesh.summary());
  }
  const std::size_t rows = shape.size() - 2;
  std::vector<Ruler> rulers;
  Dims expected;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    rulers.push_back(d < rows ? Ruler(shape[d], 1)
                              : Ruler(shape[d], block[d - rows], parts[d - rows]));
    expected.push_back(rulers.back().num_blocks());
  }
  const auto squeezed = [](Dims dims) {
    std::erase(dims, 1);
    return dims;
  };
  if (squeezed(scales.shape) != squeezed(expected)) {
    fail(
        "{}: values of shape {} with block={} have {} of shape {}, not {}; give the block= and the "
        "segments= that they were made with",
        operation, to_string(shape), block_to_string(block), scales.noun, to_string(expected),
        to_string(scales.shape));
  }
  std::size_t next = 0;  // Dimensions of size 1 pair up only where both shapes have them.
  for (std::size_t d = 0; d < shape.size(); ++d) {
    while (expected[d] != 1 && scales.shape[next] == 1) ++next;
    if (next == scales.shape.size() || scales.shape[next] != expected[d]) continue;
    const Split& split = layout.split(static_cast<int>(d));
    const Split& given = scales.layout.split(static_cast<int>(next++));
    const Holdings holdings = holdings_of(mesh, split, shape[d]);
    const Holdings needed = blocks_of(holdings, rulers[d]);
    const Holdings held = holdings_of(mesh, given, expected[d]);
    const AxisSet value_axes(mesh, split.axes);
    const AxisSet scale_axes(mesh, given.axes);
    std::set<std::pair<std::int64_t, std::int64_t>> seen;
    for (std::int64_t position = 0; position < mesh.size(); ++position) {
      const std::pair pieces(value_axes.index_of(position), scale_axes.index_of(position));
      if (!seen.insert(pieces).second || covers(held[pieces.second], needed[pieces.first]))
        continue;
      if (d >= rows && first_cut_block(holdings, rulers[d]))
        refuse_cut(operation, d, d - rows, split, holdings, rulers[d], std::nullopt);
      fail(
          "{}: the codes have layout {} and the {} {}, so device {} lacks the scale of some of its "
          "codes; split dimension {} of both alike, or replicate the {}",
          operation, layout.summary(), scales.noun, scales.layout.summary(), position, d,
          scales.noun);
    }
  }
}

}  // namespace shardmesh::quantize
