// Tensor and DTensor, and the passage of arrays to and from other libraries.

#include <pybind11/numpy.h>

#include "shardmesh/core/fail.h"
#include "shardmesh/device/device.h"
#include "shardmesh/device/dlpack.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {
namespace {

using dlpack::Abi;

const char* capsule_name(Abi abi) {
  return abi == Abi::kLegacy ? "dltensor" : "dltensor_versioned";
}

py::object helper(const char* name) { return py::module_::import("shardmesh._arrays").attr(name); }

Stream stream_for(const Streams& streams, std::int64_t gpu) {
  if (streams.size() == 1) return streams[0];
  return gpu >= 0 && gpu < std::ssize(streams) ? streams[gpu] : Stream{};
}

Tensor from_capsule(py::handle capsule, Stream stream, Mutability least,
                    std::string_view operation) {
  for (const Abi abi : {Abi::kVersioned, Abi::kLegacy}) {
    if (PyCapsule_IsValid(capsule.ptr(), capsule_name(abi)) == 0) continue;
    void* managed = PyCapsule_GetPointer(capsule.ptr(), capsule_name(abi));
    PyCapsule_SetName(capsule.ptr(),
                      abi == Abi::kLegacy ? "used_dltensor" : "used_dltensor_versioned");
    return dlpack::from_managed(managed, abi, stream, least);
  }
  fail("{}: the capsule is not an unused DLPack tensor; each can be taken once, so pass the array",
       operation);
}

Tensor from_numpy(const py::array& array) {
  TensorForm form{Dims(array.shape(), array.shape() + array.ndim()),
                  {},
                  Memory::host(),
                  array.writeable() ? Mutability::kWritable : Mutability::kReadOnly};
  const DType dtype = to_dtype(array.dtype());
  for (py::ssize_t d = 0; d < array.ndim(); ++d)
    form.strides.push_back(array.strides(d) / array.itemsize());
  return {const_cast<void*>(array.data()), dtype, std::move(form), keep(array)};
}

py::capsule to_capsule(const Tensor& tensor, py::handle stream, py::handle max_version,
                       py::handle dl_device, std::optional<bool> copy) {
  const bool versioned = !max_version.is_none() && to_dims(max_version, "max_version") >= Dims{1};
  const Abi abi = versioned ? Abi::kVersioned : Abi::kLegacy;
  Memory memory = tensor.memory();
  if (!dl_device.is_none()) {
    const Dims device = to_dims(dl_device, "dl_device");
    if (device.at(0) == dlpack::kCpu) {
      memory = Memory::host();
    } else if (!memory.is_gpu() || device != Dims{dlpack::kCuda, memory.ordinal}) {
      throw py::buffer_error("the tensor can be exported only on its own device or the CPU");
    }
  }
  // A legacy capsule cannot say that memory is read-only.
  const bool must_copy = memory != tensor.memory() ||
                         (!versioned && tensor.form().mutability == Mutability::kReadOnly);
  if (must_copy && copy == false)
    throw py::buffer_error("this export needs a copy, and copy is False");
  const bool copies = must_copy || copy == true;
  const bool unordered = py::isinstance<py::int_>(stream) && to_integer(stream, "stream") == -1;
  const Stream consumer =
      unordered || !memory.is_gpu() ? Stream{} : stream_for(to_streams(stream), 0);

  void* managed = without_gil([&] {
    const Tensor exported = copies ? default_device().copy(tensor, memory) : tensor;
    exported.lend_to(consumer);
    return dlpack::to_managed(exported, abi, copies);
  });
  return py::capsule(
      managed, capsule_name(abi), +[](PyObject* capsule) {
        for (const Abi kind : {Abi::kVersioned, Abi::kLegacy}) {
          if (PyCapsule_IsValid(capsule, capsule_name(kind)) == 0) continue;
          const py::error_scope pending;
          dlpack::release(PyCapsule_GetPointer(capsule, capsule_name(kind)), kind);
        }
      });
}

py::object tensor_numpy(const Tensor& tensor) {
  if (!tensor.memory().is_gpu()) return to_numpy(tensor);
  return to_numpy(without_gil([&] { return default_device().copy(tensor, Memory::host()); }));
}

py::object dtensor_numpy(const DTensor& tensor) {
  return to_numpy(without_gil([&] { return default_device().gather(tensor); }));
}

/// NumPy's `__array__`. `copied` says whether `array` is already a copy.
py::object as_array(const py::object& array, bool copied, const py::object& dtype,
                    std::optional<bool> copy) {
  if (copied && copy == false) throw py::value_error("a NumPy array of this tensor is a copy");
  return array.attr("astype")(dtype.is_none() ? array.attr("dtype") : dtype,
                              "copy"_a = copy == true && !copied);
}

}  // namespace

Tensor to_tensor(py::handle array, const Streams& streams, std::string_view operation) {
  if (py::isinstance<Tensor>(array)) return array.cast<Tensor>();
  if (py::isinstance<DTensor>(array)) {
    fail("{}: a DTensor is already distributed; use relayout, or unpack it", operation);
  }
  if (py::isinstance<py::capsule>(array)) {
    return from_capsule(array, stream_for(streams, 0), Mutability::kWritable, operation);
  }
  if (py::isinstance<py::array>(array) || !py::hasattr(array, "__dlpack__")) {
    return from_numpy(helper("as_plain_numpy")(array, operation));
  }
  const Dims device = to_dims(array.attr("__dlpack_device__")(), "__dlpack_device__");
  const bool on_gpu = device.at(0) == dlpack::kCuda || device.at(0) == dlpack::kCudaManaged;
  const Stream stream = on_gpu ? stream_for(streams, device.at(1)) : Stream{};
  // In DLPack, the default stream is 1.
  const auto number = std::max<std::intptr_t>(reinterpret_cast<std::intptr_t>(stream.handle), 1);
  const py::tuple exported = helper("export")(array, on_gpu ? std::optional(number) : std::nullopt);
  return from_capsule(exported[0], stream,
                      exported[1].cast<bool>() ? Mutability::kFrozen : Mutability::kWritable,
                      operation);
}

py::object to_numpy(const Tensor& tensor) {
  Dims strides = tensor.strides();
  for (std::int64_t& stride : strides) stride *= size_of(tensor.dtype());
  const py::capsule owner(new Tensor(tensor),
                          [](void* kept) { delete static_cast<Tensor*>(kept); });
  py::array array(helper("numpy_dtype")(name(tensor.dtype())), tensor.shape(), strides,
                  tensor.data(), owner);
  if (tensor.read_only()) array.attr("setflags")("write"_a = false);
  return array;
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
      .def("__repr__", [](const DTensor& t) {
        return fmt::format("<DTensor {} {} as {}>", name(t.dtype()), to_string(t.shape()),
                           t.layout().summary());
      });
}

}  // namespace shardmesh::python
