#include "shardmesh/notation/hlo.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/mesh/axis_set.h"
#include "shardmesh/notation/foreign.h"
#include "shardmesh/notation/literal.h"

namespace shardmesh {
namespace {

constexpr std::string_view kHlo = "HloSharding";

Dims counting(std::int64_t n) {
  Dims values(n);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

/// 0, 1, 2, ... reshaped to `dims`, transposed by `order`, and flattened.
struct Iota {
  Dims dims;
  Dims order;

  Dims values() const {
    const Dims strides = dense_strides(dims);
    Dims flat = {0};
    for (const std::int64_t d : order) {
      Dims longer;
      for (const std::int64_t base : flat) {
        for (std::int64_t k = 0; k < dims[d]; ++k) longer.push_back(base + k * strides[d]);
      }
      flat = std::move(longer);
    }
    return flat;
  }

  void erase(std::int64_t d) {
    dims.erase(dims.begin() + d);
    std::erase(order, d);
    for (std::int64_t& other : order) other -= other > d ? 1 : 0;
  }

  /// XLA's spelling: no dimensions of size 1, and neighbours merged where they stay neighbours.
  std::string to_string() && {
    for (std::int64_t d = std::ssize(dims) - 1; d >= 0 && dims.size() > 1; --d) {
      if (dims[d] == 1) erase(d);
    }
    for (std::size_t i = order.size() - 1; i > 0; --i) {
      if (order[i] != order[i - 1] + 1) continue;
      dims[order[i - 1]] *= dims[order[i]];
      erase(order[i]);
    }
    const std::string reshape = fmt::format("<=[{}]", fmt::join(dims, ","));
    return dims.size() == 1 ? reshape : fmt::format("{}T({})", reshape, fmt::join(order, ","));
  }
};

enum class Role : std::uint8_t { kSplit, kUnreduced, kReplicated };

/// A tile assignment: an array of devices.
struct Tiles {
  Dims shape;
  std::vector<Role> roles;  // For each dimension of `shape`.
  Dims devices;
  std::optional<Iota> iota;
};

Dims read_sizes(Scanner& in) {
  const std::size_t offset = in.offset();
  Dims sizes = literal::read_counts(in, "a size");
  std::int64_t total = 1;
  for (const std::int64_t size : sizes) {
    if (size < 1 || size > limits::kDevices / total) {
      in.fail_at(offset, fmt::format("these sizes must make 1 to {} devices", limits::kDevices));
    }
    total *= size;
  }
  if (std::ssize(sizes) > 2 * limits::kTensorRank) in.fail_at(offset, "there are too many sizes");
  return sizes;
}

Iota read_iota(Scanner& in) {
  Iota iota{.dims = read_sizes(in)};
  const Dims identity = counting(std::ssize(iota.dims));
  const std::size_t offset = in.offset();
  iota.order = in.accept("T") ? literal::read_counts(in, "a dimension") : identity;
  if (!std::is_permutation(identity.begin(), identity.end(), iota.order.begin(),
                           iota.order.end())) {
    in.fail_at(offset, fmt::format("T must list each of the {} dimensions once", identity.size()));
  }
  return iota;
}

std::vector<Role> read_roles(Scanner& in, std::size_t rank) {
  const std::size_t offset = in.offset();
  std::vector<Role> roles;
  if (in.accept_spaced("last_tile_dim_replicate")) {
    roles = {Role::kReplicated};
  } else if (in.accept_spaced("last_tile_dims=")) {
    literal::expect(in, "{");
    literal::read_items(in, "}", [&] {
      if (in.accept("replicated")) return roles.push_back(Role::kReplicated);
      if (in.accept("unreduced")) return roles.push_back(Role::kUnreduced);
      in.fail("only replicated and unreduced groups say what each device holds");
    });
  }
  if (roles.size() > rank) in.fail_at(offset, "there are more groups than tile dimensions");
  roles.insert(roles.begin(), rank - roles.size(), Role::kSplit);
  return roles;
}

Tiles read_tiles(Scanner& in) {
  Tiles tiles{.shape = read_sizes(in)};
  const std::size_t offset = in.offset();
  if (in.accept_spaced("<=")) {
    tiles.iota = read_iota(in);
    tiles.devices = tiles.iota->values();
  } else {
    do {
      if (std::ssize(tiles.devices) == limits::kDevices) in.fail("there are too many devices");
      tiles.devices.push_back(in.count("a device"));
    } while (in.accept_spaced(","));
  }
  if (std::ssize(tiles.devices) != num_elements(tiles.shape)) {
    in.fail_at(offset, fmt::format("{} devices are given for {} tiles", tiles.devices.size(),
                                   num_elements(tiles.shape)));
  }
  tiles.roles = read_roles(in, tiles.shape.size());
  return tiles;
}

/// Axis sizes in which both the iota's dimensions and the tiles' are runs of axes, if any exist.
std::optional<Dims> common_axes(const Iota& iota, const Dims& tile_shape) {
  std::vector<Dims> factors(iota.dims.size());
  auto tile = tile_shape.begin();
  std::int64_t room = 1;
  for (const std::int64_t d : iota.order) {
    for (std::int64_t left = iota.dims[d]; left > 1;) {
      while (room == 1) room = *tile++;
      const std::int64_t factor = std::min(left, room);
      if (std::max(left, room) % factor != 0) return std::nullopt;
      factors[d].push_back(factor);
      left /= factor;
      room /= factor;
    }
  }
  Dims sizes;
  for (const Dims& run : factors) sizes.insert(sizes.end(), run.begin(), run.end());
  return sizes;
}

Mesh fitting_mesh(const Tiles& tiles) {
  const auto in_order = tiles.iota ? common_axes(*tiles.iota, tiles.shape) : std::nullopt;
  std::vector<MeshAxis> axes;
  for (const std::int64_t size : in_order.value_or(tiles.shape)) {
    if (size > 1) axes.push_back({fmt::format("a{}", axes.size()), size});
  }
  if (axes.empty()) axes.push_back({"a0", 1});
  return in_order ? Mesh::local(axes) : foreign::numbered_mesh(axes, tiles.devices);
}

Dims numbers_of(const Mesh& mesh, Numbering numbering) {
  return numbering == Numbering::kDevices ? device_numbers(mesh) : counting(mesh.num_positions());
}

/// For each position, the row-major index of its tile.
Dims tile_indices(const Tiles& tiles, const Mesh& mesh, Numbering numbering) {
  if (std::ssize(tiles.devices) != mesh.size()) {
    fail("{}: the tiles have {} devices, but mesh {} has {}; give a mesh of that size, or none",
         kHlo, tiles.devices.size(), mesh.summary(), mesh.size());
  }
  std::unordered_map<std::int64_t, std::int64_t> index_of;
  for (std::int64_t i = 0; i < mesh.size(); ++i) index_of[tiles.devices[i]] = i;
  Dims indices = numbers_of(mesh, numbering);
  for (std::int64_t& number : indices) {
    const auto found = index_of.find(number);
    if (found == index_of.end()) {
      fail("{}: device {} of mesh {} has no tile; list each device once", kHlo, number,
           mesh.summary());
    }
    number = found->second;
  }
  return indices;
}

/// The mesh axes, major to minor, that number one tile dimension. `coordinate` gives a position's.
template <class Coordinate>
std::vector<std::string> axes_along(const Mesh& mesh, Coordinate coordinate) {
  const Dims strides = dense_strides(mesh.shape());
  std::vector<int> moving;
  for (int a = 0; a < std::ssize(strides); ++a) {
    if (mesh.axes()[a].size > 1 && coordinate(strides[a]) > 0) moving.push_back(a);
  }
  std::sort(moving.begin(), moving.end(),
            [&](int a, int b) { return coordinate(strides[a]) > coordinate(strides[b]); });
  AxisSet set;
  std::vector<std::string> names;
  for (const int a : moving) {
    set.add(mesh, a);
    names.push_back(mesh.axes()[a].name);
  }
  for (std::int64_t p = 0; p < mesh.size(); ++p) {
    if (set.index_of(p) == coordinate(p)) continue;
    fail(
        "{}: the tiles do not follow whole axes of mesh {} in its device order; leave the mesh out "
        "to get one that fits",
        kHlo, mesh.summary());
  }
  return names;
}

Layout tiled_layout(const Tiles& tiles, const NotationContext& context) {
  const Mesh mesh = context.mesh ? *context.mesh : fitting_mesh(tiles);
  const Dims indices =
      tile_indices(tiles, mesh, context.mesh ? context.numbering : Numbering::kDevices);
  const Dims strides = dense_strides(tiles.shape);
  std::vector<Split> splits;
  Partial partial;
  for (std::size_t d = 0; d < tiles.shape.size(); ++d) {
    if (tiles.roles[d] == Role::kReplicated) continue;
    const std::vector<std::string> axes =
        axes_along(mesh, [&](std::int64_t p) { return indices[p] / strides[d] % tiles.shape[d]; });
    if (tiles.roles[d] == Role::kSplit) {
      splits.push_back({.axes = axes});
    } else {
      partial.axes.insert(partial.axes.end(), axes.begin(), axes.end());
    }
  }
  return foreign::xla_layout(kHlo, std::move(splits), mesh, std::move(partial), context);
}

Layout maximal_layout(std::int64_t device, const NotationContext& context) {
  std::string name = fmt::format("/job:localhost/replica:0/task:0/device:CPU:{}", device);
  if (context.mesh) {
    const Mesh& mesh = *context.mesh;
    const Dims numbers =
        numbers_of(mesh, mesh.is_single_device() ? Numbering::kDevices : context.numbering);
    const auto found = std::find(numbers.begin(), numbers.end(), device);
    name = found == numbers.end() ? "" : mesh.device_at(found - numbers.begin());
    if (name.empty()) fail("{}: mesh {} names no device {}", kHlo, mesh.summary(), device);
  }
  return Layout::on_single_device(Mesh::on_single_device(name));
}

Layout read_sharding(Scanner& in, const NotationContext& context) {
  if (in.accept_spaced("devices=")) return tiled_layout(read_tiles(in), context);
  if (in.accept_spaced("maximal")) {
    literal::expect(in, "device=");
    return maximal_layout(in.count("a device"), context);
  }
  const bool unreduced = in.accept_spaced("unreduced");
  if (!unreduced && !in.accept_spaced("replicated")) {
    in.fail(in.rest().starts_with('{')
                ? "this is a tuple of shardings; give one of them"
                : "expected devices=, replicated, maximal or unreduced; no other kind says what "
                  "each device holds");
  }
  const Mesh& mesh = foreign::need_mesh(kHlo, context);
  return {std::vector<Split>(foreign::rank_of(kHlo, 0, context)), mesh,
          unreduced ? Partial{.axes = mesh.dim_names()} : Partial{}};
}

}  // namespace

std::string to_hlo(const Layout& layout, const NotationContext& context) {
  const Mesh& mesh = layout.mesh();
  if (layout.is_single_device()) {
    return fmt::format("{{maximal device={}}}", device_numbers(mesh)[0]);
  }
  foreign::check_xla(kHlo, layout, context);
  Iota iota{.dims = mesh.shape()};
  const auto take = [&](const std::vector<std::string>& axes) {
    std::int64_t size = 1;
    for (const std::string& axis : axes) {
      const std::int64_t index = mesh.axis_index(axis);
      if (std::count(iota.order.begin(), iota.order.end(), index) > 0) continue;
      iota.order.push_back(index);
      size *= iota.dims[index];
    }
    return size;
  };
  Dims shape;
  for (const Split& split : layout.splits()) {
    if (split.wildcard != Wildcard::kNone) {
      foreign::refuse(kHlo, layout, "it has no wildcards; name an axis or leave it unsharded");
    }
    shape.push_back(take(split.axes));
  }
  const std::int64_t unreduced = take(layout.partial().axes);
  const std::int64_t replicas = take(mesh.dim_names());
  if (replicas == mesh.size()) return "{replicated}";
  if (unreduced == mesh.size()) return "{unreduced}";

  if (unreduced > 1) shape.push_back(unreduced);
  if (replicas > 1) shape.push_back(replicas);
  std::string groups = replicas > 1 ? " last_tile_dim_replicate" : "";
  if (unreduced > 1) {
    groups = fmt::format(" last_tile_dims={{unreduced{}}}", replicas > 1 ? ", replicated" : "");
  }
  std::string devices;
  if (context.numbering == Numbering::kDevices) {
    const Dims numbers = device_numbers(mesh);
    Dims listed = iota.values();
    for (std::int64_t& position : listed) position = numbers[position];
    // XLA sorts the replicas of each tile.
    for (auto tile = listed.begin(); tile != listed.end(); tile += replicas) {
      std::sort(tile, tile + replicas);
    }
    devices = fmt::format("{}", fmt::join(listed, ","));
  } else {
    devices = std::move(iota).to_string();
  }
  return fmt::format("{{devices=[{}]{}{}}}", fmt::join(shape, ","), devices, groups);
}

Layout parse_hlo(std::string_view text, const NotationContext& context) {
  Scanner in(kHlo, text);
  // As an attribute: sharding={...} in HLO, and mhlo.sharding = "{...}" in MLIR.
  if (!literal::read_dotted(in).empty()) literal::expect(in, "=");
  const bool quoted = in.accept("\"");
  literal::expect(in, "{");
  Layout layout = read_sharding(in, context);
  if (in.accept_spaced("metadata=")) literal::skip_value(in);
  literal::expect(in, "}");
  if (quoted) in.expect("\"");
  in.expect_end();
  return layout;
}

}  // namespace shardmesh
