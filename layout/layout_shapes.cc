// The members of Layout that apply it to a shape.

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/layout/layout.h"
#include "shardmesh/layout/partition.h"

namespace shardmesh {
namespace {

constexpr std::int64_t kUnknown = -1;

void check_rank(std::string_view operation, const Layout& layout, const Dims& shape) {
  if (!layout.is_single_device() && std::ssize(shape) != layout.rank()) {
    fail(
        "{}: shape {} has rank {}, but layout {} has rank {}; give the layout one entry for each "
        "dimension",
        operation, to_string(shape), shape.size(), layout.summary(), layout.rank());
  }
}

void check_size(std::string_view operation, const Layout& layout, std::int64_t dim,
                std::int64_t size) {
  if (size < 0 || size > limits::kTensorBytes) {
    fail("{}: dimension {} has size {}; sizes are from 0 to 2^60", operation, dim, size);
  }
  const Split& split = layout.split(dim);
  if (split.wildcard != Wildcard::kNone) {
    fail(
        "{}: dimension {} of layout {} is '{}', which places nothing; name an axis or leave it "
        "unsharded",
        operation, dim, layout.summary(), split.to_string());
  }
  if (const auto fixed = split.fixed_size(); fixed && *fixed != size) {
    fail("{}: dimension {} has size {}, but the {} of layout {} add up to {}; make them agree",
         operation, dim, size,
         !split.ranges.empty() ? "ranges"
         : split.sizes.empty() ? "segments"
                               : "sizes",
         layout.summary(), *fixed);
  }
  if (split.rule != SplitRule::kZigzag) return;
  const std::int64_t chunks = 2 * layout.num_shards(dim);
  const Dims parts = split.segments.empty() ? Dims{size} : split.segments;
  for (std::size_t s = 0; s < parts.size(); ++s) {
    const std::int64_t block = split.block_of(s);
    if (parts[s] % chunks == 0 && parts[s] / chunks % block == 0) continue;
    fail("{}: layout {} cuts {}dimension {} into {} equal chunks{}, but its size is {}; pad it",
         operation, layout.summary(), split.segments.empty() ? "" : "each segment of ", dim, chunks,
         block == 1 ? "" : fmt::format(" of whole blocks of {}", block), parts[s]);
  }
}

/// The size that every piece of a dimension has, if they agree.
std::optional<std::int64_t> common_size(const Layout& layout, std::int64_t dim, std::int64_t size) {
  const Split& split = layout.split(dim);
  if (split.has_default_options()) {
    const std::int64_t pieces = layout.num_shards(dim);
    return size % pieces == 0 ? std::optional(size / pieces) : std::nullopt;
  }
  const Partition partition(layout.mesh(), split, size);
  const std::int64_t first = partition.piece_size(0);
  for (std::int64_t piece = 1; piece < partition.num_pieces(); ++piece) {
    if (partition.piece_size(piece) != first) return std::nullopt;
  }
  return first;
}

/// For each dimension, `read(partition, piece)` of the piece at `position`.
template <class Read>
auto for_each_piece(std::string_view operation, const Layout& layout, const Dims& shape,
                    std::int64_t position, Read read) {
  layout.check_shape(operation, shape);
  layout.mesh().id_at(position);  // Checks the position.
  std::vector<decltype(read(std::declval<Partition>(), 0))> result;
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
    const Partition partition(layout.mesh(), layout.split(d), shape[d]);
    result.push_back(read(partition, partition.piece_of(position)));
  }
  return result;
}

}  // namespace

void Layout::check_shape(std::string_view operation, const Dims& shape) const {
  if (type() == LayoutType::kEmpty) {
    fail("{}: the empty layout has no devices; use a layout on a mesh", operation);
  }
  check_rank(operation, *this, shape);
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) check_size(operation, *this, d, shape[d]);
}

Dims Layout::shard_shape(const Dims& shape, std::int64_t position) const {
  return for_each_piece("shard_shape", *this, shape, position,
                        [](const Partition& p, std::int64_t piece) { return p.piece_size(piece); });
}

ShardRanges Layout::shard_ranges(const Dims& shape, std::int64_t position) const {
  return for_each_piece("shard_ranges", *this, shape, position,
                        [](const Partition& p, std::int64_t piece) { return p.ranges(piece); });
}

Dims Layout::local_shape_from_global_shape(const Dims& shape) const {
  constexpr std::string_view kOperation = "local_shape_from_global_shape";
  check_rank(kOperation, *this, shape);
  Dims local = shape;
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
    if (shape[d] == kUnknown) {
      num_shards(d);  // Refuses wildcards.
      continue;
    }
    check_size(kOperation, *this, d, shape[d]);
    const std::optional<std::int64_t> size = common_size(*this, d, shape[d]);
    if (!size) {
      fail("{}: dimension {} of shape {} is cut unevenly by {}; ask shard_shape for each position",
           kOperation, d, shardmesh::to_string(shape), summary());
    }
    local[d] = *size;
  }
  return local;
}

Dims Layout::global_shape_from_local_shape(const Dims& shape) const {
  constexpr std::string_view kOperation = "global_shape_from_local_shape";
  check_rank(kOperation, *this, shape);
  Dims global = shape;
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
    const std::int64_t pieces = num_shards(d);
    if (shape[d] == kUnknown) continue;
    if (shape[d] < 0 || shape[d] > limits::kTensorBytes / pieces) {
      fail("{}: {} shards of size {} make no valid dimension; sizes are from 0 to 2^60, or -1",
           kOperation, pieces, shape[d]);
    }
    const Split& s = split(d);
    if (s.has_default_options()) {
      global[d] *= pieces;
      continue;
    }
    if (s.repeat && s.segments.empty() && pieces > 1 && shape[d] > 0 && shape[d] <= s.block) {
      fail(
          "{}: shards of one block may be repeats under {}, so they do not fix dimension {}; "
          "state the global shape",
          kOperation, summary(), d);
    }
    global[d] = s.fixed_size().value_or(shape[d] * pieces);
    check_size(kOperation, *this, d, global[d]);
    if (common_size(*this, d, global[d]) != shape[d]) {
      fail("{}: no tensor has shards that all have shape {} under {}; check dimension {}",
           kOperation, shardmesh::to_string(shape), summary(), d);
    }
  }
  return global;
}

}  // namespace shardmesh
