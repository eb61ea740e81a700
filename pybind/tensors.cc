// Tensor and DTensor.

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

}  // namespace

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

  py::class_<DTensor>(module, "DTensor", "A tensor laid out on a mesh.")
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
            return as_array(dtensor_numpy(t), true, dtype, copy);
          },
          "dtype"_a = py::none(), "copy"_a = py::none())
      .def("_repr_svg_", [](const DTensor& t) { return to_svg(t.layout(), t.shape()); })
      .def("__repr__", [](const DTensor& t) {
        return fmt::format("<DTensor {} {} as {}>", name(t.dtype()), to_string(t.shape()),
                           t.layout().summary());
      });
}

}  // namespace shardmesh::python
