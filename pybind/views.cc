// View, the functions that make one, and Halo.

#include "shardmesh/device/views.h"
#include "shardmesh/device/quantized.h"

#include <set>

#include "shardmesh/core/fail.h"
#include "shardmesh/device/halo.h"
#include "shardmesh/pybind/bindings.h"
#include "shardmesh/pybind/number.h"

namespace shardmesh::python {
namespace {

/// One integer, or several.
Dims to_integers(py::handle value, std::string_view what) {
  return py::isinstance<py::iterable>(value) ? to_dims(value, what) : Dims{to_integer(value, what)};
}

Index to_index(py::handle item) {
  if (item.is_none()) return NewAxis();
  if (item.is(py::ellipsis())) return Ellipsis();
  if (py::isinstance<py::slice>(item)) {
    const auto end = [&](const char* name) -> std::optional<std::int64_t> {
      const py::object value = item.attr(name);
      if (value.is_none()) return std::nullopt;
      if (PyIndex_Check(value.ptr()) == 0)
        refuse_type(value, fmt::format("View: the {} of a slice", name), "an integer");
      const Py_ssize_t clamped = PyNumber_AsSsize_t(value.ptr(), nullptr);
      if (PyErr_Occurred() != nullptr) throw py::error_already_set();
      return clamped;
    };
    return Slice{end("start"), end("stop"), end("step").value_or(1)};
  }
  const bool is_array = py::len(py::getattr(item, "shape", py::tuple())) > 0;
  if (PyIndex_Check(item.ptr()) == 0 || py::isinstance<py::bool_>(item) || is_array) {
    refuse_type(item,
                fmt::format("View: there is no fancy indexing, so the index {:.60}",
                            py::repr(item).cast<std::string>()),
                "an integer, a slice, None or ...");
  }
  return to_integer(item, "View: an index");
}

View get_item(py::handle self, py::handle key) {
  std::vector<Index> indices;
  if (!py::isinstance<py::tuple>(key)) return slice(to_view(self, "View"), {to_index(key)});
  for (const py::handle item : key) indices.push_back(to_index(item));
  return slice(to_view(self, "View"), indices);
}

py::object view_numpy(const View& view) {
  return to_numpy(without_gil([&] { return default_device().gather(view); }));
}

std::vector<View> to_pieces(py::handle tensors, std::string_view operation) {
  if (!is_list(tensors)) refuse_type(tensors, fmt::format("{}: tensors", operation), "a list");
  std::vector<View> parts;
  for (const py::handle part : tensors)
    parts.push_back(to_view(part, fmt::format("{}: part {}", operation, parts.size())));
  return parts;
}

/// As in NumPy, one width or one pair serves every dimension.
View pad_view(py::handle tensor, py::handle widths, py::handle value) {
  const View view = to_view(tensor, "pad: the tensor");
  std::vector<std::pair<std::int64_t, std::int64_t>> pairs;
  const auto add = [&](py::handle given) {
    const Dims pair = to_integers(given, "pad: widths");
    if (pair.empty() || pair.size() > 2)
      fail("pad: widths holds {}; give (before, after)", to_string(pair));
    pairs.emplace_back(pair.front(), pair.back());
  };
  if (py::isinstance<py::iterable>(widths) &&
      (py::len(widths) == 0 || py::isinstance<py::iterable>(widths[py::int_(0)]))) {
    for (const py::handle pair : widths) add(pair);
  } else {
    add(widths);
    pairs.resize(view.shape().size(), pairs[0]);
  }
  return pad(view, pairs, to_element(value, "pad: the value"));
}

View roll_view(py::handle tensor, py::handle shift, py::handle dim) {
  View view = to_view(tensor, "roll: the tensor");
  if (dim.is_none()) return roll(view, to_integer(shift, "roll: shift"));
  const Dims dims = to_integers(dim, "roll: dim");
  Dims shifts = to_integers(shift, "roll: shift");
  if (shifts.size() == 1) shifts.resize(dims.size(), shifts[0]);
  if (shifts.size() != dims.size()) {
    fail("roll: shift is {} and dim is {}; give a shift for each dimension", to_string(shifts),
         to_string(dims));
  }
  for (std::size_t i = 0; i < dims.size(); ++i) view = roll(view, shifts[i], dims[i]);
  return view;
}

View flip_view(py::handle tensor, py::handle dim) {
  View view = to_view(tensor, "flip: the tensor");
  if (dim.is_none()) return flip(view);
  std::set<std::int64_t> seen;
  for (const std::int64_t d : to_integers(dim, "flip: dim")) {
    if (!seen.insert(resolve_dim("flip", view.shape(), d)).second)
      fail("flip: dimension {} is given twice; give it once", d);
    view = flip(view, d);
  }
  return view;
}

py::object transpose_either(py::handle tensor, py::handle order) {
  const View view = to_view(tensor, "transpose: the tensor");
  const Dims dims = order.is_none() ? Dims() : to_dims(order, "transpose: order");
  if (view.mosaic()) return py::cast(transpose(view, dims));
  return py::cast(transpose(view.tensors()[0], dims));
}

Halo make_halo(py::handle shape, py::handle dtype, const Layout& layout, py::handle widths,
               const std::variant<bool, std::vector<bool>>& periodic, py::handle stream) {
  const Dims dims = to_dims(shape, "Halo: shape");
  const DType type = to_dtype(dtype);
  Dims rims = to_integers(widths, "Halo: widths");
  if (!py::isinstance<py::iterable>(widths)) rims.resize(dims.size(), rims[0]);
  const bool* all = std::get_if<bool>(&periodic);
  const auto wraps = all != nullptr ? std::vector(dims.size(), *all) : std::get<1>(periodic);
  const Streams streams = to_streams(stream);
  return without_gil([&] { return Halo(dims, type, layout, rims, wraps, streams); });
}

void bind_halo(py::module_& module) {
  py::class_<Halo>(module, "Halo",
                   R"doc(
A tensor whose components each have a rim of the elements around them.

It starts as zeros. Shards may be uneven or empty, and a rim may be wider than a neighbour or
than the tensor. A dimension that is not split has a rim too. A dimension with a rim must give
each device one range, so it cannot be cyclic or fused.

Args:
    widths: The rim's width in each dimension.
    periodic: Whether all dimensions, or which, wrap around. The rim beyond an open edge is
        never written, so it can hold boundary values.
)doc")
      .def(py::init(&make_halo), "shape"_a, "dtype"_a, "layout"_a, "widths"_a, "periodic"_a = false,
           py::kw_only(), "stream"_a = py::none())
      .def_property_readonly(
          "interior", [](const Halo& h) { return h.interior(); },
          "The DTensor in the middle of the components.")
      .def_property_readonly("components", &Halo::components, "The local arrays, with their rims.")
      .def(
          "exchange",
          [](Halo& self, py::handle stream) {
            const Streams streams = to_streams(stream);
            without_gil([&] { self.exchange(streams); });
          },
          "stream"_a = py::none(),
          "Fills the rims, corners too. Those past an open edge stay as they are.");
}

}  // namespace

void bind_views(py::module_& module) {
  py::class_<View>(module, "View",
                   "Elements of DTensors as one array. Nothing moves until it is copied.")
      .def_property_readonly(
          "shape", [](const View& v) { return to_tuple(v.shape()); }, "The global shape.")
      .def_property_readonly(
          "dtype", [](const View& v) { return name(v.dtype()); },
          "The name of its element type, such as 'bfloat16'.")
      .def("numpy", &view_numpy,
           "A copy of it all. Across processes, all of its tensors' meshes call it.")
      .def(
          "__array__",
          [](const View& v, const py::object& dtype, std::optional<bool> copy) {
            warn_if_collective(v);
            return as_array(view_numpy(v), true, dtype, copy);
          },
          "dtype"_a = py::none(), "copy"_a = py::none())
      .def("__repr__", [](const View& v) {
        const std::size_t count = v.tensors().size();
        return fmt::format("<View {} {} of {} tensor{}>", name(v.dtype()), to_string(v.shape()),
                           count, count == 1 ? "" : "s");
      });
  for (const py::handle type : {py::type::handle_of<DTensor>(), py::type::handle_of<View>(),
                                py::type::handle_of<Quantized>()}) {
    type.attr("__getitem__") =
        py::cpp_function(&get_item, py::name("__getitem__"), py::is_method(type));
    type.attr("__iter__") = py::none();  // Or Python would iterate by indexing.
  }

  py::class_<Quantized>(py::type::of<Quantized>())
      .def(
          "numpy", [](const Quantized& q) { return view_numpy(q); },
          "All of its values, as float32. Across processes, all of its mesh calls it.");

  module.def(
      "unfuse",
      [](const DTensor& tensor, py::handle dim, py::handle sizes) {
        return unfuse(tensor, to_integer(dim, "unfuse: dim"),
                      sizes.is_none() ? Dims() : to_dims(sizes, "unfuse: sizes"));
      },
      "tensor"_a, "dim"_a, "sizes"_a = py::none(),
      "Views of a dimension's fused parts: its split's segments or, if it is whole, of sizes.");
  module.def(
      "transpose", &transpose_either, "tensor"_a, "order"_a = py::none(),
      "A view with the dimensions reversed, or in this order. That of a DTensor is a DTensor.");
  module.def(
      "reshape",
      [](py::handle tensor, py::handle shape) {
        return reshape(to_view(tensor, "reshape: the tensor"),
                       to_integers(shape, "reshape: shape"));
      },
      "tensor"_a, "shape"_a,
      "A view of the elements in another shape, of which one size may be -1.");
  module.def(
      "concat",
      [](py::handle tensors, py::handle dim) {
        return concat(to_pieces(tensors, "concat"), to_integer(dim, "concat: dim"));
      },
      "tensors"_a, "dim"_a = 0, "A view of tensors end to end along a dimension.");
  module.def(
      "stack",
      [](py::handle tensors, py::handle dim) {
        return stack(to_pieces(tensors, "stack"), to_integer(dim, "stack: dim"));
      },
      "tensors"_a, "dim"_a = 0, "A view of tensors of one shape along a new dimension.");
  module.def("pad", &pad_view, "tensor"_a, "widths"_a, "value"_a = 0,
             "A view with (before, after) elements of a value added to each dimension.");
  module.def("roll", &roll_view, "tensor"_a, "shift"_a, "dim"_a = py::none(),
             "A view whose elements are shifted, and wrap around.");
  module.def("flip", &flip_view, "tensor"_a, "dim"_a = py::none(),
             "A view with one dimension, or all, in reverse.");
  bind_halo(module);
}

}  // namespace shardmesh::python
