#include "shardmesh/device/tensor/pack.h"

#include <algorithm>

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/device.h"
#include "shardmesh/layout/partition.h"

namespace shardmesh {
namespace {

void check_kinds(std::string_view operation, const std::vector<ShardDescription>& components,
                 const Layout& layout, DType dtype, std::int64_t rank) {
  for (std::size_t c = 0; c < components.size(); ++c) {
    const ShardDescription& component = components[c];
    if (std::ssize(component.shape) != rank) {
      fail(
          "{}: component {} has rank {} (shape {}), but layout {} needs rank {}; give each "
          "device's shard with all its dimensions",
          operation, c, component.shape.size(), to_string(component.shape), layout.summary(), rank);
    }
    if (component.dtype != dtype) {
      fail("{}: component {} has dtype {}, but the tensor has {}; convert them to one dtype",
           operation, c, name(component.dtype), name(dtype));
    }
  }
}

/// The size of a dimension, from one component for each of its pieces.
std::int64_t infer_size(std::string_view operation, const std::vector<ShardDescription>& components,
                        const std::vector<std::int64_t>& positions, const Layout& layout,
                        std::int64_t dim) {
  const Split& split = layout.split(dim);
  if (const auto fixed = split.fixed_size()) return *fixed;
  const Partition partition(layout.mesh(), split, 0);
  Dims sizes(partition.num_pieces(), -1);
  for (std::size_t c = components.size(); c-- > 0;) {
    sizes[partition.piece_of(positions[c])] = components[c].shape[dim];
  }
  const auto [smallest, largest] = std::minmax_element(sizes.begin(), sizes.end());
  if (*smallest < 0) {
    fail(
        "{}: other processes hold part of dimension {} of layout {}, so its size is unknown "
        "here; give shape",
        operation, dim, layout.summary());
  }
  if (split.repeat && sizes.size() > 1 && *largest > 0 && *largest <= split.block) {
    fail("{}: under layout {}, the shards of dimension {} may repeat each other; give shape",
         operation, layout.summary(), dim);
  }
  std::int64_t total = 0;
  for (const std::int64_t size : sizes) {
    if (__builtin_add_overflow(total, size, &total)) {
      fail("{}: the sizes of dimension {} overflow; check the components", operation, dim);
    }
  }
  return total;
}

}  // namespace

Packing check_shards(std::string_view operation, const std::vector<ShardDescription>& components,
                     const Layout& layout, const std::optional<Dims>& shape,
                     std::optional<DType> dtype) {
  const auto session = Session::current();
  const auto bound = session->bind(operation, layout.mesh());
  const std::vector<std::int64_t>& positions = bound->positions;
  if (layout.type() == LayoutType::kEmpty) layout.check_shape(operation, {});
  if (components.size() != positions.size()) {
    fail("{}: there are {} components, but mesh {} has {} local devices; give one for each",
         operation, components.size(), layout.mesh().summary(), positions.size());
  }
  if (components.empty() && !(shape && dtype)) {
    fail("{}: this process holds no device of mesh {}; give shape and dtype, or use empty",
         operation, layout.mesh().summary());
  }
  if (!dtype) dtype = components[0].dtype;
  const std::int64_t rank =
      !layout.is_single_device() ? layout.rank() : std::ssize(shape ? *shape : components[0].shape);
  check_kinds(operation, components, layout, *dtype, rank);

  Dims global = shape.value_or(Dims());
  for (std::int64_t d = 0; !shape && d < rank; ++d) {
    global.push_back(infer_size(operation, components, positions, layout, d));
  }
  layout.check_shape(operation, global);
  if (!layout.partial().axes.empty())
    check_reducible(operation, *dtype, layout.partial().reduction);

  std::vector<std::pair<std::int64_t, std::int32_t>> places;
  for (std::size_t c = 0; c < components.size(); ++c) {
    const Slot& slot = bound->placement[positions[c]];
    if (const Dims wanted = layout.shard_shape(global, positions[c]);
        components[c].shape != wanted) {
      fail(
          "{}: component {} (position {}) has shape {}, but layout {} gives it {} of the global "
          "shape {}; cut it as shard_ranges says, or declare the sizes in a Split",
          operation, c, positions[c], to_string(components[c].shape), layout.summary(),
          to_string(wanted), to_string(global));
    }
    if (const Memory wanted = session->memory_of(slot.rank); components[c].memory != wanted) {
      fail(
          "{}: component {} is on {}, but its device {} is on {}; pack does not copy, so move "
          "it there or use distribute",
          operation, c, components[c].memory.to_string(), layout.mesh().device_at(positions[c]),
          wanted.to_string());
    }
    places.emplace_back(positions[c], slot.index);
  }
  return {std::move(global), *dtype, std::move(places)};
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): part of the Device's interface.
DTensor Device::pack(const std::vector<Tensor>& components, const Layout& layout,
                     const std::optional<Dims>& shape, std::optional<DType> dtype) {
  std::vector<ShardDescription> shards;
  shards.reserve(components.size());
  for (const Tensor& c : components) shards.push_back({c.shape(), c.dtype(), c.memory()});
  const Packing packing = check_shards("pack", shards, layout, shape, dtype);
  check_shape("pack", packing.shape, packing.dtype);
  return assemble(packing.shape, packing.dtype, layout, components, packing.places);
}

}  // namespace shardmesh
