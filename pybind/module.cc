// The module's entry point, its errors, and the conversions of plain arguments.

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/pybind/bindings.h"
#include "shardmesh/pybind/kernel_values.h"

namespace shardmesh::python {
namespace {

py::str to_text(const std::string& bytes) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

template <class... Args>
void raise(const char* name, const Error& error, const Args&... args) {
  const py::object type = py::module_::import("shardmesh._errors").attr(name);
  PyErr_SetObject(type.ptr(), type(to_text(error.what()), args...).ptr());
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const ParseError& error) {
    raise("ParseError", error, to_text(error.cause()), error.offset());
  } catch (const InvalidArgument& error) {
    raise("InvalidArgumentError", error);
  } catch (const Unavailable& error) {
    raise("UnavailableError", error);
  } catch (const OutOfMemory& error) {
    raise("OutOfMemoryError", error);
  } catch (const DeviceError& error) {
    raise("DeviceError", error);
  } catch (const Timeout& error) {
    raise("TimeoutError", error);
  } catch (const Disagreement& error) {
    raise("DisagreementError", error);
  } catch (const CommunicationError& error) {
    raise("CommunicationError", error);
  } catch (const Error& error) {
    raise("Error", error);
  }
}

bool is_collection(py::handle value) {
  return !py::isinstance<py::str>(value) && !py::isinstance<py::bytes>(value) &&
         py::isinstance<py::iterable>(value);
}

/// Before another entry is taken from an iterable, which may be endless.
void check_length(std::size_t taken, std::string_view what) {
  if (taken == limits::kDevices) {
    fail("{} has more than the limit of {} entries; check the value", what, limits::kDevices);
  }
}

Stream to_stream(py::handle value) {
  auto handle = py::reinterpret_borrow<py::object>(value);
  if (value.is_none()) return {};
  if (!py::isinstance<py::int_>(value)) {
    if (py::hasattr(value, "cuda_stream")) {
      handle = value.attr("cuda_stream");
    } else if (py::hasattr(value, "ptr")) {
      handle = value.attr("ptr");
    } else if (py::hasattr(value, "__cuda_stream__")) {
      handle = value.attr("__cuda_stream__")()[py::int_(1)];
    }
  }
  if (PyIndex_Check(handle.ptr()) == 0) refuse_type(value, "stream", "a CUDA stream or its handle");
  // 0, 1 and 2 are CUDA's default streams; no real handle lies in the first page.
  const std::int64_t address = to_integer(handle, "stream");
  if (address < 0 || (address > 2 && address < 4096)) {
    fail("stream: {} is not a CUDA stream's handle; pass the framework's stream object", address);
  }
  return {reinterpret_cast<void*>(address)};  // NOLINT(performance-no-int-to-ptr)
}

/// Pickle's protocols 0 and 1 would make an instance of pybind11's base class, which aborts.
void pickle_by_protocol_two(const py::handle module) {
  const py::handle base = py::type::of<Tensor>().attr("__base__");
  const py::handle object(reinterpret_cast<PyObject*>(&PyBaseObject_Type));
  const auto reduce = [object](py::handle self, int protocol) {
    return object.attr("__reduce_ex__")(self, std::max(protocol, 2));
  };
  for (const py::handle value : module.attr("__dict__").attr("values")()) {
    if (PyType_Check(value.ptr()) && PyObject_IsSubclass(value.ptr(), base.ptr()) == 1) {
      value.attr("__reduce_ex__") =
          py::cpp_function(reduce, py::name("__reduce_ex__"), py::is_method(value));
    }
  }
}

}  // namespace

void refuse_type(py::handle value, std::string_view what, std::string_view wanted) {
  const py::object type = py::module_::import("shardmesh._errors").attr("ArgumentTypeError");
  py::set_error(
      type,
      fmt::format("{} must be {}, not {}", what, wanted, Py_TYPE(value.ptr())->tp_name).c_str());
  throw py::error_already_set();
}

std::int64_t to_integer(py::handle value, std::string_view what) {
  const auto index = py::reinterpret_steal<py::object>(PyNumber_Index(value.ptr()));
  if (!index) {
    PyErr_Clear();
    refuse_type(value, what, "an integer");
  }
  int overflow = 0;
  const std::int64_t result = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  if (overflow != 0) fail("{} overflows 64 bits; check the value", what);
  return result;
}

Dims to_dims(py::handle values, std::string_view what) {
  Dims dims;
  if (PyTuple_Check(values.ptr()) && PyTuple_GET_SIZE(values.ptr()) <= limits::kTensorRank) {
    const auto tuple = py::reinterpret_borrow<py::tuple>(values);
    dims.reserve(tuple.size());
    for (const py::handle value : tuple) dims.push_back(to_integer(value, what));
    return dims;
  }
  if (!is_collection(values)) refuse_type(values, what, "a sequence of integers");
  for (const py::handle value : values) {
    check_length(dims.size(), what);
    dims.push_back(to_integer(value, what));
  }
  return dims;
}

DType to_dtype(py::handle value) {
  if (py::isinstance<py::str>(value)) return parse_dtype(value.cast<std::string>());
  return parse_dtype(
      py::module_::import("shardmesh._arrays").attr("dtype_name")(value).cast<std::string>());
}

std::vector<std::string> to_names(py::handle value, std::string_view what) {
  if (py::isinstance<py::str>(value)) return {value.cast<std::string>()};
  if (!is_collection(value)) refuse_type(value, what, "a name or a sequence of names");
  std::vector<std::string> names;
  for (const py::handle name : value) {
    check_length(names.size(), what);
    if (!py::isinstance<py::str>(name)) refuse_type(name, what, "made of names");
    names.push_back(name.cast<std::string>());
  }
  return names;
}

Streams to_streams(py::handle value) {
  if (value.is_none()) return {};
  if (!py::isinstance<py::list>(value) && !py::isinstance<py::tuple>(value))
    return {to_stream(value)};
  Streams streams;
  for (const py::handle stream : value) streams.push_back(to_stream(stream));
  return streams;
}

PlanOptions to_plan_options(py::handle max_scratch, bool native_collectives, bool fast_reductions) {
  PlanOptions options{{}, native_collectives, fast_reductions};
  if (!max_scratch.is_none()) options.max_scratch = to_integer(max_scratch, "max_scratch");
  return options;
}

py::tuple to_tuple(const Dims& dims) {
  py::tuple tuple(dims.size());
  for (std::size_t d = 0; d < dims.size(); ++d) tuple[d] = py::int_(dims[d]);
  return tuple;
}

std::shared_ptr<py::object> keep(py::object object) {
  return {new py::object(std::move(object)), [](py::object* kept) {
            if (Py_IsInitialized() == 0) kept->release();
            const auto gil = *kept ? std::make_unique<HeldGil>() : nullptr;
            delete kept;
          }};
}

PYBIND11_MODULE(_core, module) {
  module.doc() = "The C++ library behind shardmesh.";
  module.attr("__version__") = SHARDMESH_VERSION;
  py::register_local_exception_translator(translate);
  watch_interpreter();

  bind_values(module);
  bind_plan(module);
  bind_tensors(module);
  bind_operations(module);
  bind_cluster(module);
  bind_checkpoint(module);
  bind_dtensor_device(module);
  bind_interop(module);
  bind_triton(module);
  bind_kernel_packages(module);
  pickle_by_protocol_two(module);
}

}  // namespace shardmesh::python
