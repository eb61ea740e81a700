#include "shardmesh/layout/layout.h"

#include <algorithm>
#include <array>
#include <utility>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/mesh/mesh_text.h"

namespace shardmesh {
namespace {

bool is_whole(const Split& split) {
  return split.axes.empty() && split.wildcard == Wildcard::kNone;
}

void check_rank(std::int64_t rank) {
  if (rank < 0 || rank > limits::kTensorRank) {
    fail("Layout: rank {} is outside the limits; use 0 to {}", rank, limits::kTensorRank);
  }
}

void check_type(LayoutType type, const Mesh& mesh, bool has_content) {
  if (type > LayoutType::kParted) {
    fail("Layout: {} is not a layout type; use STATIC, PARTED or SINGLE_DEVICE",
         static_cast<int>(type));
  }
  if (type == LayoutType::kEmpty) {
    if (!mesh.is_empty() || has_content) fail("Layout: no type is set; use STATIC or PARTED");
  } else if (mesh.is_empty()) {
    fail("Layout: the mesh is empty; use one with devices");
  } else if (type == LayoutType::kSingleDevice) {
    if (!mesh.is_single_device()) {
      fail(
          "Layout: a single-device layout needs a single-device mesh, not {}; give a split or "
          "None for each dimension",
          mesh.summary());
    }
    if (has_content) fail("Layout: a single-device layout holds a whole tensor; drop the specs");
  } else if (mesh.is_single_device()) {
    fail("Layout: the single device {} has no axes to lay a tensor on; use a single-device layout",
         mesh.summary());
  }
}

/// Checks that every axis exists and has one use.
void check_axes(const std::vector<Split>& splits, const Mesh& mesh, const Partial& partial) {
  constexpr std::int64_t kUnused = -1;
  const std::int64_t pending = std::ssize(splits);
  Dims users(mesh.axes().size(), kUnused);
  const auto describe = [&](std::int64_t user) {
    return user == pending ? "the pending reduction" : fmt::format("dimension {}", user);
  };
  for (std::int64_t user = 0; user <= pending; ++user) {
    for (const std::string& axis : user == pending ? partial.axes : splits[user].axes) {
      const std::optional<int> index = mesh.find_axis(axis);
      if (!index) fail("Layout: {}", unknown_axis_message(mesh, axis));
      if (users[*index] != kUnused) {
        fail("Layout: axis {} of mesh {} is used twice, by {} and by {}; keep one of them",
             quote(axis), mesh.summary(), describe(users[*index]), describe(user));
      }
      users[*index] = user;
    }
  }
}

std::int64_t count_pieces(const Split& split, const Mesh& mesh) {
  std::int64_t pieces = 1;
  for (const std::string& axis : split.axes) pieces *= mesh.dim_size(axis);
  return pieces;
}

void check_count(std::string_view field, std::size_t given, const Split& split, const Mesh& mesh) {
  if (given > 0 && static_cast<std::int64_t>(given) != count_pieces(split, mesh)) {
    fail("Layout: {} {} are given, but {} makes {} pieces on mesh {}; give one for each", given,
         field, fmt::join(split.axes, "*"), count_pieces(split, mesh), mesh.summary());
  }
}

/// Equal placements get equal spellings.
void normalize(Split& split) {
  if (split.axes.size() == 1 && split.rule == SplitRule::kFlat) split.rule = SplitRule::kNested;
  if (!split.blocks.empty() && std::ranges::min(split.blocks) == std::ranges::max(split.blocks)) {
    split.block = std::exchange(split.blocks, {})[0];
  }
  for (std::vector<Range>& own : split.ranges) {
    for (const Range range : std::exchange(own, {})) {
      if (range.empty()) continue;
      if (own.empty() || own.back().stop != range.start) own.push_back(range);
      own.back().stop = range.stop;
    }
  }
}

/// The most parts that a piece has of a dimension, counting a pattern that repeats once.
std::int64_t count_parts(const Split& split, const Mesh& mesh) {
  std::size_t most = std::max<std::size_t>(split.segments.size(), 1);
  for (const std::vector<Range>& own : split.ranges) most = std::max(most, own.size());
  const auto listed = static_cast<std::int64_t>(most);
  if (listed == 1 || listed > limits::kSegments) return listed;
  return std::min(listed, Partition(mesh, split, split.fixed_size().value_or(0)).num_segments());
}

void check_splits(std::vector<Split>& splits, const Mesh& mesh) {
  std::int64_t segments = 1;
  for (Split& split : splits) {
    split.check();
    check_count("sizes", split.sizes.size(), split, mesh);
    check_count("lists of ranges", split.ranges.size(), split, mesh);
    normalize(split);
    segments *= count_parts(split, mesh);
    if (segments > limits::kSegments) {
      fail("Layout: there are more than {} segments; use fewer", limits::kSegments);
    }
  }
}

}  // namespace

struct Layout::Data {
  std::vector<Split> splits;
  Mesh mesh;
  Partial partial;
  LayoutType type;
  std::uint64_t portable_hash;
  std::array<std::int32_t, limits::kTensorRank> pieces;  // By dimension.
};

Layout::Layout() {
  static const Layout empty({}, Mesh(), {}, LayoutType::kEmpty);
  data_ = empty.data_;
}

Layout::Layout(std::vector<Split> splits, Mesh mesh, Partial partial, LayoutType type) {
  check_type(type, mesh, !splits.empty() || !partial.axes.empty());
  check_rank(std::ssize(splits));
  check_axes(splits, mesh, partial);
  check_splits(splits, mesh);

  if (partial.axes.empty()) partial = {};
  std::sort(partial.axes.begin(), partial.axes.end(),
            [&](const auto& a, const auto& b) { return mesh.axis_index(a) < mesh.axis_index(b); });

  Hasher hasher;
  hasher.add(type).add(splits.size()).add(partial.reduction).add(partial.axes.size());
  for (const std::string& axis : partial.axes) hasher.add_text(axis);
  for (const MeshAxis& axis : mesh.axes()) hasher.add_text(axis.name).add(axis.size);
  for (const Split& split : splits) {
    hasher.add(split.axes.size()).add(split.rule).add(split.block).add(split.repeat);
    hasher.add(split.wildcard).add_all(split.sizes).add_all(split.segments);
    for (const std::string& axis : split.axes) hasher.add_text(axis);
    for (const std::int64_t block : split.blocks) hasher.add(block);
    for (const std::vector<Range>& own : split.ranges) {
      hasher.add(own.size());
      for (const Range range : own) hasher.add(range.start).add(range.stop);
    }
  }
  decltype(Data::pieces) pieces{};
  for (std::size_t d = 0; d < splits.size(); ++d) {
    pieces[d] = static_cast<std::int32_t>(count_pieces(splits[d], mesh));
  }
  data_ = std::make_shared<const Data>(
      Data{std::move(splits), std::move(mesh), std::move(partial), type, hasher.value(), pieces});
}

Layout Layout::from_specs(const std::vector<std::string>& specs, Mesh mesh, LayoutType type) {
  check_rank(std::ssize(specs));
  std::vector<Split> splits;
  for (const std::string& spec : specs) {
    if (spec != "scalar") {
      splits.push_back(split_from_spec(spec));
    } else if (specs.size() > 1) {
      fail("Layout: 'scalar' means rank 0, so it stands alone; drop it or the other specs");
    }
  }
  return {std::move(splits), std::move(mesh), {}, type};
}

Layout Layout::replicated(Mesh mesh, std::int64_t rank) {
  check_rank(rank);
  return {std::vector<Split>(rank), std::move(mesh)};
}

Layout Layout::batch_sharded(Mesh mesh, const std::string& batch_dim, std::int64_t rank,
                             std::int64_t axis) {
  check_rank(rank);
  if (axis < 0 || axis >= rank) {
    fail("Layout: a tensor of rank {} has no dimension {} to shard; dimensions count from 0", rank,
         axis);
  }
  std::vector<Split> splits(rank);
  splits[axis].axes = {batch_dim};
  return {std::move(splits), std::move(mesh)};
}

Layout Layout::inner_sharded(Mesh mesh, const std::string& inner_dim, std::int64_t rank) {
  check_rank(rank);
  return batch_sharded(std::move(mesh), inner_dim, rank, rank - 1);
}

Layout Layout::on_single_device(Mesh mesh) {
  return {{}, std::move(mesh), {}, LayoutType::kSingleDevice};
}

const Mesh& Layout::mesh() const { return data_->mesh; }
const std::vector<Split>& Layout::splits() const { return data_->splits; }
const Partial& Layout::partial() const { return data_->partial; }
LayoutType Layout::type() const { return data_->type; }
std::uint64_t Layout::portable_hash() const { return data_->portable_hash; }
std::uint64_t Layout::hash() const { return portable_hash() ^ mesh().hash(); }

const Split& Layout::split(std::int64_t dim) const {
  static const Split whole;
  if (is_single_device()) return whole;
  if (dim < 0 || dim >= rank()) {
    fail("Layout: {} has no dimension {}; dimensions count from 0", summary(), dim);
  }
  return splits()[dim];
}

bool Layout::is_fully_replicated() const {
  return !is_single_device() && partial().axes.empty() &&
         std::all_of(splits().begin(), splits().end(), is_whole);
}

bool Layout::is_batch_parallel() const {
  return rank() > 0 && !is_whole(splits()[0]) && partial().axes.empty() &&
         std::all_of(splits().begin() + 1, splits().end(), is_whole);
}

bool Layout::is_tensorflow_compatible() const {
  return partial().axes.empty() && std::all_of(splits().begin(), splits().end(), [](const auto& s) {
           return s.axes.size() <= 1 && s.has_default_options();
         });
}

std::vector<std::string> Layout::sharding_specs() const {
  if (!is_tensorflow_compatible()) {
    fail("Layout: TensorFlow's sharding specs cannot express {}; read splits and partial instead",
         summary());
  }
  std::vector<std::string> specs;
  for (const Split& split : splits()) specs.emplace_back(spec_of(split));
  return specs;
}

std::int64_t Layout::num_shards(std::int64_t dim) const {
  const Split& s = split(dim);
  if (s.wildcard != Wildcard::kNone) {
    fail(
        "Layout: dimension {} of {} is '{}', which has no shard count; name an axis or leave it "
        "unsharded",
        dim, summary(), s.to_string());
  }
  return is_single_device() ? 1 : data_->pieces[dim];
}

Layout Layout::to_parted() const { return {splits(), mesh(), partial(), LayoutType::kParted}; }

Layout Layout::resolve_matches(const Layout& source) const {
  const auto matches = [](const Split& s) { return s.wildcard == Wildcard::kMatch; };
  if (std::none_of(splits().begin(), splits().end(), matches)) return *this;
  std::vector<Split> resolved = splits();
  for (std::int64_t d = 0; d < rank(); ++d) {
    if (matches(resolved[d])) resolved[d] = source.split(d);
  }
  return {std::move(resolved), mesh(), partial(), type()};
}

bool Layout::operator==(const Layout& other) const {
  return data_ == other.data_ ||
         (hash() == other.hash() && type() == other.type() && splits() == other.splits() &&
          partial() == other.partial() && mesh() == other.mesh());
}

}  // namespace shardmesh
