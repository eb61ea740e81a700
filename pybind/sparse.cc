// SparseDTensor.

#include "shardmesh/pybind/resident.h"

namespace shardmesh::python {
namespace {

SparseDTensor pack_triples(py::handle triples, const Layout& layout, py::handle shape,
                           py::handle dtype) {
  constexpr std::string_view kWanted = "a list with (indices, values, shape) for each local device";
  if (!py::isinstance<py::sequence>(triples))
    refuse_type(triples, "pack_sparse: components", kWanted);
  std::vector<SparseTensor> components;
  for (const py::handle item : triples) {
    if (!py::isinstance<py::sequence>(item) || py::len(item) != 3) {
      refuse_type(item, "pack_sparse: components", kWanted);
    }
    const auto triple = py::reinterpret_borrow<py::sequence>(item);
    components.push_back(to_sparse(triple[0], triple[1], triple[2], "pack_sparse"));
  }
  const auto dims =
      shape.is_none() ? std::nullopt : std::optional(to_dims(shape, "pack_sparse: shape"));
  const auto type = dtype.is_none() ? std::nullopt : std::optional(to_dtype(dtype));
  return without_gil([&] { return pack_sparse(components, layout, dims, type); });
}

py::list unpack_triples(const SparseDTensor& tensor) {
  py::list triples;
  for (const SparseTensor& component : unpack(tensor)) {
    triples.append(py::make_tuple(component.indices, component.values, to_tuple(component.shape)));
  }
  return triples;
}

py::object sparse_numpy(py::handle self) {
  const auto& tensor = self.cast<const SparseDTensor&>();
  const auto device = device_of<SparseDTensor>(self);
  return to_numpy(without_gil([&] { return gather(tensor, engine_of(device)); }));
}

py::object sparse_to_dense(py::handle self) {
  const auto& tensor = self.cast<const SparseDTensor&>();
  const auto device = device_of<SparseDTensor>(self);
  return on(device, without_gil([&] { return to_dense(tensor, engine_of(device)); }));
}

}  // namespace

SparseTensor to_sparse(py::handle indices, py::handle values, py::handle shape,
                       std::string_view operation) {
  Dims dims = to_dims(shape, std::string(operation) + ": a sparse shape");
  const py::object typed =
      py::module_::import("shardmesh._arrays").attr("as_indices")(indices, dims.size());
  return {to_tensor(typed, {}, operation), to_tensor(values, {}, operation), std::move(dims)};
}

void bind_sparse(py::module_& module) {
  py::class_<SparseDTensor>(module, "SparseDTensor", "A coordinate list laid out on a mesh.")
      .def_property_readonly(
          "shape", [](const SparseDTensor& t) { return to_tuple(t.shape()); }, "The global shape.")
      .def_property_readonly(
          "dtype", [](const SparseDTensor& t) { return name(t.dtype()); },
          "The name of its element type, such as 'bfloat16'.")
      .def_property_readonly(
          "layout", [](const SparseDTensor& t) { return t.layout(); }, "How it lies on its mesh.")
      .def("numpy", &sparse_numpy, "The dense whole. Across processes, all of its mesh call it.")
      .def("to_dense", &sparse_to_dense, "A DTensor in the same layout, with zeros filled in.")
      .def("__repr__", [](const SparseDTensor& t) {
        return "<SparseDTensor " + std::string(name(t.dtype())) + " " + to_string(t.shape()) +
               " as " + t.layout().summary() + ">";
      });
  module.def("pack_sparse", &pack_triples, "components"_a, "layout"_a, "shape"_a = py::none(),
             py::kw_only(), "dtype"_a = py::none(),
             "Joins (indices, values, shape) of each local device, with no copy.");
  module.def("unpack", &unpack_triples, "tensor"_a,
             "(indices, values, shape) of each local component, with no copy.");
  module.def(
      "distribute_sparse",
      [](py::handle indices, py::handle values, py::handle shape, const Layout& layout) {
        const SparseTensor whole = to_sparse(indices, values, shape, "distribute_sparse");
        return without_gil([&] { return distribute(whole, layout); });
      },
      "indices"_a, "values"_a, "shape"_a, "layout"_a,
      "Copies each local device's entries out of a whole coordinate list.");
}

}  // namespace shardmesh::python
