// Tensor and DTensor.

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/device/device.h"
#include "shardmesh/device/dlpack.h"
#include "shardmesh/picture/picture.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {
namespace {

py::object tensor_numpy(const Tensor& tensor) {
  if (!tensor.memory().is_gpu()) return to_numpy(tensor);
  return to_numpy(without_gil([&] { return default_device().copy(tensor, Memory::host()); }));
}

py::object dtensor_numpy(const DTensor& tensor) {
  return to_numpy(without_gil([&] { return default_device().gather(tensor); }));
}

/// `tensor`, in new memory of this process. It sends nothing.
DTensor copy_of(const DTensor& tensor) {
  std::vector<Tensor> components = Device::unpack(tensor);
  for (Tensor& component : components)
    component = default_device().copy(component, component.memory());
  return default_device().pack(components, tensor.layout(), tensor.shape(), tensor.dtype());
}

/// The reverse of pickling. `components` are dense bytes.
DTensor restore(const Layout& layout, const Dims& shape, const std::string& dtype,
                const std::vector<std::string_view>& components) {
  DTensor tensor = default_device().empty(shape, parse_dtype(dtype), layout);
  if (components.size() != tensor.num_components()) fail("pickle: a DTensor lacks components");
  for (std::size_t c = 0; c < components.size(); ++c) {
    const Tensor out = tensor.component(c);
    if (out.num_bytes() != std::ssize(components[c])) fail("pickle: a DTensor's data is cut short");
    const Tensor in(const_cast<char*>(components[c].data()), out.dtype(), {.shape = out.shape()});
    default_device().copy_into(in, out);
  }
  return tensor;
}

}  // namespace

bool is_local(const View& view) {
  return std::ranges::all_of(view.tensors(), [](const DTensor& tensor) {
    return std::ssize(tensor.storage()) == tensor.layout().mesh().num_positions();
  });
}

void warn_if_collective(const View& view) {
  static bool warned = false;  // Under the GIL.
  if (is_local(view) || std::exchange(warned, true)) return;
  constexpr const char* kText =
      "NumPy is gathering a DTensor, which every process of its mesh must do at the same point; "
      "call numpy() on all of them, and use its result";
  if (PyErr_WarnEx(PyExc_UserWarning, kText, 1) != 0) throw py::error_already_set();
}

py::object as_array(const py::object& array, bool copied, const py::object& dtype,
                    std::optional<bool> copy) {
  const py::object result = array.attr("astype")(dtype.is_none() ? array.attr("dtype") : dtype,
                                                 "copy"_a = copy == true && !copied);
  if (copy == false && (copied || !result.is(array))) {
    throw py::value_error("this NumPy array of the tensor would be a copy, and copy is False");
  }
  return result;
}

void bind_tensors(py::module_& module) {
  py::class_<Tensor>(module, "Tensor",
                     "A view of one device's memory, which DLPack passes on with no copy.")
      .def_property_readonly(
          "shape", [](const Tensor& t) { return to_tuple(t.shape()); },
          "The size of each dimension.")
      .def_property_readonly(
          "strides", [](const Tensor& t) { return to_tuple(t.strides()); }, "In elements.")
      .def_property_readonly(
          "dtype", [](const Tensor& t) { return name(t.dtype()); },
          "The name of its element type, such as 'bfloat16'.")
      .def_property_readonly("device", &Tensor::device, "The logical device, such as 'GPU:3'.")
      .def_property_readonly("nbytes", &Tensor::num_bytes, "The size of its elements together.")
      .def_property_readonly("read_only", &Tensor::read_only,
                             "Whether it is refused as a destination.")
      .def(
          "data_ptr", [](const Tensor& t) { return reinterpret_cast<std::uintptr_t>(t.data()); },
          "The address of its first element. Unlike DLPack, this orders no stream.")
      .def("numpy", &tensor_numpy, "A view of host memory, or a copy of a GPU's.")
      .def(
          "__array__",
          [](const Tensor& t, const py::object& dtype, std::optional<bool> copy) {
            return as_array(tensor_numpy(t), t.memory().is_gpu(), dtype, copy);
          },
          "dtype"_a = py::none(), "copy"_a = py::none())
      .def("__dlpack__", &to_capsule, py::kw_only(), "stream"_a = py::none(),
           "max_version"_a = py::none(), "dl_device"_a = py::none(), "copy"_a = py::none())
      .def("__dlpack_device__",
           [](const Tensor& t) {
             return std::pair(t.memory().is_gpu() ? dlpack::kCuda : dlpack::kCpu,
                              t.memory().ordinal);
           })
      .def("__repr__", [](const Tensor& t) {
        return fmt::format("<Tensor {} {} on {}>", name(t.dtype()), to_string(t.shape()),
                           t.device());
      });

  py::class_<DTensor>(module, "DTensor", R"doc(
A tensor laid out on a mesh.

It has `+ - * / // % **`, `< <= > >=`, `@`, `-t` and `abs(t)`, with tensors and Python's
numbers, and with NumPy's dtypes and broadcasting. `==` and `!=` compare its elements only with
numbers: tensors compare with each other, and hash, by identity. Narrow floats are summed in
float32. Results have no pending reduction.

One element converts to bool, int, float or complex. A larger tensor is true, as any object is,
but the truth of a larger tensor of bools is an error. It can be copied, and pickled if this
process has all its devices. Copies and `repr` send nothing, and nor does `float` of a
replicated tensor.
)doc")
      .def_property_readonly(
          "shape", [](const DTensor& t) { return to_tuple(t.shape()); }, "The global shape.")
      .def_property_readonly(
          "dtype", [](const DTensor& t) { return name(t.dtype()); },
          "The name of its element type, such as 'bfloat16'.")
      .def_property_readonly(
          "layout", [](const DTensor& t) { return t.layout(); }, "How it lies on its mesh.")
      .def("numpy", &dtensor_numpy,
           "A copy of the whole tensor. Across processes, all of its mesh call it.")
      .def(
          "__array__",
          [](const DTensor& t, const py::object& dtype, std::optional<bool> copy) {
            warn_if_collective(t);
            return as_array(dtensor_numpy(t), true, dtype, copy);
          },
          "dtype"_a = py::none(), "copy"_a = py::none())
      .def("_repr_svg_", [](const DTensor& t) { return to_svg(t.layout(), t.shape()); })
      .def("__copy__", &copy_of, WithoutGil())
      .def("__repr__", [](const py::object& self) {
        const auto& t = self.cast<const DTensor&>();
        const py::object values =
            py::module_::import("shardmesh._printing").attr("values_of")(self);
        return fmt::format("<DTensor {} {} as {}>{}", name(t.dtype()), to_string(t.shape()),
                           t.layout().summary(), values.cast<std::string>());
      });
  module.def("restore_dtensor", &restore, WithoutGil());
  module.def("is_local", [](py::handle tensor) { return is_local(to_view(tensor, "tensor")); });
  module.def("mesh_of", [](py::handle tensor) {
    return to_view(tensor, "tensor").tensors()[0].layout().mesh();
  });
}

}  // namespace shardmesh::python
