// The passage of arrays to and from other libraries.

#include <pybind11/numpy.h>

#include <algorithm>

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
  const auto owner = keep(array);
  Tensor tensor(const_cast<void*>(array.data()), dtype, std::move(form), owner);
  // `resize(refcheck=False)` moves the memory of an array that owns it.
  const auto* address = static_cast<const void*>(&py::detail::array_proxy(array.ptr())->data);
  if (array.owndata())
    tensor.set_tether({static_cast<const void* const*>(address), nullptr, owner});
  return tensor;
}

/// PyTorch tells nobody when it frees a storage in place, and asking needs the GIL. So this finds
/// the address and the size among the first words of its C++ object, whose layout no header here
/// gives.
Tether tether_to(const py::object& storage) {
  const auto number = [&](const char* method) {
    return storage.attr(method)().cast<std::int64_t>();
  };
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* first = reinterpret_cast<std::int64_t*>(storage.attr("_cdata").cast<std::intptr_t>());
  const std::int64_t* last = first + 9;
  const std::int64_t* address = std::find(first, last, number("data_ptr"));
  const std::int64_t* bytes = std::find(address, last, number("nbytes"));
  if (bytes != last) return {reinterpret_cast<const void* const*>(address), bytes, keep(storage)};
  py::module_::import("warnings")
      .attr("warn")("shardmesh cannot tell when this version of PyTorch frees a tensor's storage");
  return {};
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
  const auto [kind, index] =
      helper("dlpack_device")(array, operation).cast<std::pair<std::int64_t, std::int64_t>>();
  const bool on_gpu = kind == dlpack::kCuda || kind == dlpack::kCudaManaged;
  const Stream stream = on_gpu ? stream_for(streams, index) : Stream{};
  // In DLPack, the default stream is 1.
  const auto number = std::max<std::intptr_t>(reinterpret_cast<std::intptr_t>(stream.handle), 1);
  const py::tuple exported =
      helper("export")(array, on_gpu ? std::optional(number) : std::nullopt, operation);
  Tensor tensor = from_capsule(
      exported[0], stream, exported[1].cast<bool>() ? Mutability::kFrozen : Mutability::kWritable,
      operation);
  if (!exported[2].is_none()) tensor.set_tether(tether_to(exported[2]));
  return tensor;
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

std::function<Tensor(const ShardRanges&)> to_reader(py::handle callback, const Streams& streams) {
  if (PyCallable_Check(callback.ptr()) == 0) {
    refuse_type(callback, "from_callback: callback", "a function of a shard's ranges");
  }
  return [kept = keep(py::reinterpret_borrow<py::object>(callback)),
          streams](const ShardRanges& ranges) {
    const HeldGil gil;
    return to_tensor((*kept)(to_list(ranges)), streams, "from_callback");
  };
}

py::capsule to_capsule(const Tensor& tensor, py::handle stream, py::handle max_version,
                       py::handle dl_device, std::optional<bool> copy) {
  const bool versioned = !max_version.is_none() && to_dims(max_version, "max_version") >= Dims{1};
  const Abi abi = versioned ? Abi::kVersioned : Abi::kLegacy;
  Memory memory = tensor.memory();
  if (!dl_device.is_none()) {
    const Dims device = to_dims(dl_device, "dl_device");
    if (device == Dims{dlpack::kCpu, 0}) {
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

}  // namespace shardmesh::python
