#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/core/dtype.h"
#include "shardmesh/core/shape.h"
#include "shardmesh/layout/split.h"
#include "shardmesh/mesh/mesh.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// The numbers are those of TensorFlow's Python enum, which differ from the wire's.
enum class LayoutType : std::uint8_t {
  kEmpty = 0,
  kStatic = 1,
  kSingleDevice = 2,
  kParted = 3,  ///< Places data as kStatic does.
};

/// A pending reduction: the tensor's value is the components along `axes`, combined.
struct Partial {
  std::vector<std::string> axes;  ///< None means that nothing is pending.
  Reduction reduction = Reduction::kSum;

  bool operator==(const Partial&) const = default;
};

/// For each dimension, the global indices that a shard holds, in local order.
using ShardRanges = std::vector<std::vector<Range>>;

/// How a tensor lies on a mesh: a Split for each dimension, and optionally a pending reduction.
/// Mesh axes used by neither replicate. Immutable, cheap to copy, and safe to share between
/// threads.
class Layout {
 public:
  /// The empty layout, which no tensor can have.
  Layout();
  /// The one validator behind every other way to make a layout. Throws InvalidArgument.
  Layout(std::vector<Split> splits, Mesh mesh, Partial partial = {},
         LayoutType type = LayoutType::kStatic);

  /// From TensorFlow's specs: for each dimension an axis name, "unsharded", "any" or "match".
  static Layout from_specs(const std::vector<std::string>& specs, Mesh mesh,
                           LayoutType type = LayoutType::kStatic);
  static Layout replicated(Mesh mesh, std::int64_t rank);
  /// Dimension `axis` is split over the mesh axis `batch_dim`; the others are whole.
  static Layout batch_sharded(Mesh mesh, const std::string& batch_dim, std::int64_t rank,
                              std::int64_t axis = 0);
  static Layout inner_sharded(Mesh mesh, const std::string& inner_dim, std::int64_t rank);
  /// A tensor of any rank, whole, on a single-device mesh.
  static Layout on_single_device(Mesh mesh);
  /// Reads any of the text forms. Throws ParseError.
  static Layout parse(std::string_view text);

  const Mesh& mesh() const;
  const std::vector<Split>& splits() const;
  /// Its axes are in mesh order.
  const Partial& partial() const;
  LayoutType type() const;
  /// 0 for a single-device layout, which fits every rank.
  std::int64_t rank() const { return std::ssize(splits()); }
  /// The split of a dimension; for a single-device layout, whole whatever `dim` is.
  const Split& split(std::int64_t dim) const;

  bool is_single_device() const { return type() == LayoutType::kSingleDevice; }
  bool is_fully_replicated() const;
  /// Whether the first dimension is split and no other is.
  bool is_batch_parallel() const;
  /// Whether TensorFlow can express it: at most one axis on a dimension, with no options, and no
  /// pending reduction.
  bool is_tensorflow_compatible() const;
  /// TensorFlow's specs. Throws InvalidArgument unless `is_tensorflow_compatible()`.
  std::vector<std::string> sharding_specs() const;
  /// The number of pieces that a dimension is cut into.
  std::int64_t num_shards(std::int64_t dim) const;
  Layout to_parted() const;
  /// This layout with each "match" replaced by that dimension's split in `source`.
  Layout resolve_matches(const Layout& source) const;

  /// Throws InvalidArgument, naming `operation`, unless a tensor of this shape can have the layout.
  void check_shape(std::string_view operation, const Dims& shape) const;
  Dims shard_shape(const Dims& shape, std::int64_t position) const;
  /// Ranges are merged where adjacent; an empty dimension has none.
  ShardRanges shard_ranges(const Dims& shape, std::int64_t position) const;

  /// The shape that all shards have; throws if they differ. -1 means unknown and is kept.
  Dims local_shape_from_global_shape(const Dims& shape) const;
  /// The shape of the tensor all of whose shards have this one. -1 means unknown and is kept.
  Dims global_shape_from_local_shape(const Dims& shape) const;

  /// TensorFlow's text if it can express the layout; else a form that TensorFlow refuses.
  std::string to_string() const;
  /// "x=2,y=4:[x*y,_]". Loses nothing.
  std::string to_short_string() const;
  /// The short form on the mesh's summary, for messages.
  std::string summary() const;

  std::uint64_t hash() const;
  /// Covers the mesh's axes but not its devices, so it is the same in every process.
  std::uint64_t portable_hash() const;
  bool operator==(const Layout& other) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

}  // namespace shardmesh
#pragma GCC visibility pop

template <>
struct std::hash<shardmesh::Layout> {
  std::size_t operator()(const shardmesh::Layout& layout) const { return layout.hash(); }
};
