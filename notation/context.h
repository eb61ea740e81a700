#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "shardmesh/core/shape.h"
#include "shardmesh/mesh/mesh.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// PyTorch's `fully_shard` and `distribute_tensor` may place different data under the same
/// `_StridedShard`: on sizes that do not divide, and over a dimension that was strided already.
enum class StridedOrder : std::uint8_t {
  kUnstated,          ///< Refuse where they differ.
  kFullyShard,        ///< The axes cut in the order that the split factors spell, as in FSDP2.
  kDistributeTensor,  ///< The axes cut in mesh order.
};

/// What the device numbers in XLA's and Shardy's text stand for.
enum class Numbering : std::uint8_t {
  kPositions,  ///< Mesh positions, as JAX writes them.
  kDevices,    ///< The `device_numbers` of the mesh.
};

/// What a notation leaves unsaid.
struct NotationContext {
  /// For text that names no mesh.
  std::optional<Mesh> mesh;
  /// With it, a conversion is exact or refused. Without it, sizes are taken to divide evenly.
  std::optional<Dims> shape;
  /// For text that leaves trailing dimensions out, when there is no `shape`.
  std::optional<std::int64_t> rank;
  StridedOrder order = StridedOrder::kUnstated;
  Numbering numbering = Numbering::kPositions;
  /// Told, in a sentence, whatever a conversion had to assume or leave out.
  std::function<void(const std::string&)> on_note;

  void note(const std::string& text) const {
    if (on_note) on_note(text);
  }
};

/// What a printout says of the tensor, beside its layout.
struct Stated {
  std::optional<Dims> shape;
  std::string dtype;  ///< As it is spelt there; may be empty.
  /// An HLO instruction has a shard's shape once its program has been partitioned.
  bool may_be_local = false;
  bool is_jax = false;
};

/// The number by which people know the device at each position: the index in its name where that
/// tells all devices apart, else its id.
Dims device_numbers(const Mesh& mesh);

}  // namespace shardmesh
#pragma GCC visibility pop
