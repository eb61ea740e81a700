// Reading and writing the notations of other systems.

#include "shardmesh/notation/notation.h"

#include "shardmesh/notation/tidy_text.h"
#include "shardmesh/notation/torch.h"
#include "shardmesh/pybind/rules.h"

namespace shardmesh::python {
namespace {

NotationContext to_context(std::optional<Mesh> mesh, py::handle shape,
                           std::optional<std::int64_t> rank,
                           const std::optional<std::string>& order) {
  return {.mesh = std::move(mesh),
          .shape = to_optional_dims(shape, "shape"),
          .rank = rank,
          .order = order ? parse_strided_order(*order) : StridedOrder::kUnstated};
}

/// Text as it is, and any other object as it prints.
std::string to_pasted(py::handle value) {
  if (py::isinstance<py::bytes>(value)) return value.cast<std::string>();
  return to_name(py::isinstance<py::str>(value) ? py::str(value) : py::repr(value), "text");
}

}  // namespace

void bind_notation(py::module_& module) {
  module.def(
      "read_layout",
      [](py::handle text, std::optional<Mesh> mesh, py::handle shape,
         std::optional<std::int64_t> rank, const std::optional<std::string>& order) {
        Layout layout = read_layout(to_pasted(text), to_context(mesh, shape, rank, order));
        if (mesh) check_stated_mesh(layout, *mesh);
        return layout;
      },
      "text"_a, "mesh"_a = py::none(), py::kw_only(), "shape"_a = py::none(), "rank"_a = py::none(),
      "order"_a = py::none(),
      "A layout in any notation, as logs print it. The other arguments say what it leaves unsaid.");
  module.def(
      "read_mesh", [](py::handle text) { return read_mesh(to_pasted(text)); }, "text"_a,
      "A mesh in any notation, as logs print it.");
  module.def(
      "write_layout",
      [](const Layout& layout, const std::string& notation, py::handle shape,
         const std::optional<std::string>& order) {
        return write_layout(layout, parse_notation(notation), to_context({}, shape, {}, order));
      },
      "layout"_a, "notation"_a, py::kw_only(), "shape"_a = py::none(), "order"_a = py::none(),
      "The layout as 'tf', 'short', 'proto', 'json', 'torch', 'jax', 'hlo' or 'shardy' text.");
}

}  // namespace shardmesh::python
