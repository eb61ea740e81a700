// The members that TensorFlow's Python classes add to Mesh and Layout.

#include <algorithm>
#include <set>

#include "shardmesh/core/text.h"
#include "shardmesh/device/defaults.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/pybind/values.h"

namespace shardmesh::python {
namespace {

py::object tensorflow_helper(const char* name) {
  return py::module_::import("shardmesh._specs").attr(name);
}

std::vector<std::string> to_device_names(py::handle devices) {
  return tensorflow_helper("device_names")(devices).cast<std::vector<std::string>>();
}

Mesh mesh_from_array(const std::vector<std::string>& dim_names, const py::object& global_device_ids,
                     py::handle local_device_ids, py::handle local_devices, std::string mesh_name,
                     py::handle global_devices, bool use_xla_spmd) {
  const py::object array = py::module_::import("numpy").attr("asarray")(global_device_ids);
  const Dims shape = to_dims(array.attr("shape"), "Mesh: shape");
  if (shape.size() != dim_names.size()) {
    fail(
        "Mesh: there are {} axis names, and global_device_ids has shape {}; give it a dimension "
        "for each",
        dim_names.size(), to_string(shape));
  }
  MeshFields fields{.name = std::move(mesh_name), .use_xla_spmd = use_xla_spmd};
  for (std::size_t a = 0; a < shape.size(); ++a) fields.axes.push_back({dim_names[a], shape[a]});
  fields.global_device_ids = to_dims(array.attr("ravel")(), "Mesh: global_device_ids");
  if (!std::ranges::is_sorted(fields.global_device_ids))
    fail("Mesh: global_device_ids must sequentially increase; order the devices instead");
  fields.local_device_ids = to_dims(local_device_ids, "Mesh: local_device_ids");
  fields.local_devices = to_device_names(local_devices);
  if (!global_devices.is_none()) fields.global_devices = to_device_names(global_devices);
  std::set<std::string_view> seen;
  for (const std::string& device : fields.local_devices) {
    if (!seen.insert(device).second) fail("Mesh: {} is given twice; list it once", quote(device));
  }
  return Mesh(std::move(fields));
}

py::dict location_of(const Mesh& mesh, std::int64_t position) {
  py::dict location;
  const Dims coordinates = mesh.device_location(position);
  for (std::size_t a = 0; a < coordinates.size(); ++a)
    location[py::str(mesh.axes()[a].name)] = coordinates[a];
  return location;
}

py::object coords(const Mesh& mesh, py::handle index) {
  const std::int64_t size = std::max<std::int64_t>(mesh.size(), 1);
  const std::int64_t position = (to_integer(index, "coords: device_idx") % size + size) % size;
  return py::module_::import("numpy").attr("array")(mesh.device_location(position), "int32");
}

Layout without_dims(const Layout& layout, py::handle given) {
  const Dims dims = py::isinstance<py::iterable>(given) ? to_dims(given, "delete: dims")
                                                        : Dims{to_integer(given, "delete: dims")};
  if (layout.is_single_device()) return layout;
  std::set<std::int64_t> gone;
  for (const std::int64_t dim : dims) gone.insert(resolve_dim("delete", Dims(layout.rank()), dim));
  std::vector<Split> splits;
  for (std::int64_t d = 0; d < layout.rank(); ++d) {
    if (!gone.contains(d)) splits.push_back(layout.split(d));
  }
  return {std::move(splits), layout.mesh(), layout.partial(), layout.type()};
}

py::list offset_to_shard(const Layout& layout) {
  const Mesh& mesh = layout.mesh();
  std::vector<AxisSet> dimensions(layout.rank());
  for (std::size_t d = 0; d < dimensions.size(); ++d) {
    for (const std::string& axis : layout.splits()[d].axes)
      dimensions[d].add(mesh, mesh.axis_index(axis));
  }
  py::list shards;
  for (std::int64_t position = 0; position < mesh.size(); ++position) {
    Dims pieces;
    for (const AxisSet& axes : dimensions) pieces.push_back(axes.index_of(position));
    shards.append(to_tuple(pieces));
  }
  return shards;
}

Mesh on_device(py::handle device) {
  return Mesh::on_single_device(to_device_names(py::make_tuple(device))[0]);
}

}  // namespace

void bind_tensorflow(py::module_& module) {
  py::class_<Mesh> mesh(py::type::of<Mesh>());
  mesh.def(py::init(&mesh_from_array), "dim_names"_a, "global_device_ids"_a, "local_device_ids"_a,
           "local_devices"_a, "mesh_name"_a = "", "global_devices"_a = py::none(),
           "use_xla_spmd"_a = false)
      .def_static("from_device", &on_device, "device"_a, "A single-device mesh.")
      .def_static(
          "from_proto",
          [](const py::object& proto) {
            return mesh_from_proto(std::string_view(proto_bytes(proto, "Mesh")));
          },
          "proto"_a, "From a MeshProto, or its bytes.")
      .def("coords", &coords, "device_idx"_a,
           "The coordinates of a position, modulo the size, as an array.")
      .def_property_readonly(
          "strides", [](const Mesh& self) { return dense_strides(self.shape()); },
          "What a step along each axis adds to a position.")
      .def(
          "local_device_locations",
          [](const Mesh& self) {
            py::list locations;
            for (const std::int64_t position : self.local_positions())
              locations.append(location_of(self, position));
            return locations;
          },
          "For each local device, a dict of its coordinates by axis.")
      .def(
          "unravel_index",
          [](const Mesh& self) {
            py::dict locations;
            for (std::int64_t position = 0; position < self.size(); ++position)
              locations[py::int_(self.id_at(position))] = location_of(self, position);
            return locations;
          },
          "For each device id, a dict of its coordinates by axis.")
      .def(
          "__getitem__",
          [](const Mesh& self, const std::string& axis) {
            if (!self.contains_dim(axis))
              throw py::key_error(
                  fmt::format("mesh {} has no axis {}", self.summary(), quote(axis)));
            return tensorflow_helper("MeshDimension")(axis, self.dim_size(axis));
          },
          "dim_name"_a);
  mesh.attr("__iter__") = py::none();  // Or Python would iterate by indexing.

  py::class_<Layout>(py::type::of<Layout>())
      .def_static(
          "from_device",
          [](py::handle device) { return Layout::on_single_device(on_device(device)); }, "device"_a,
          "A whole tensor on one device.")
      .def_static("from_single_device_mesh", &Layout::on_single_device, "mesh"_a,
                  "A whole tensor on that mesh's device.")
      .def_static(
          "from_proto",
          [](const py::object& proto) {
            return layout_from_proto(std::string_view(proto_bytes(proto, "Layout")));
          },
          "layout_proto"_a, "From a LayoutProto, or its bytes.")
      .def("delete", &without_dims, "dims"_a, "The layout without one dimension, or several.")
      .def("offset_to_shard", &offset_to_shard,
           "For each position, the number of its piece of each dimension.");

  module.def("current_default", &DefaultScope::current);
}

}  // namespace shardmesh::python
