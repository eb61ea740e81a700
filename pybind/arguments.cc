// Plain arguments and results, to and from Python.

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/device/quantized.h"
#include "shardmesh/pybind/bindings.h"
#include "shardmesh/pybind/number.h"

namespace shardmesh::python {
namespace {

/// Not a set, whose order differs from one process to the next.
bool is_collection(py::handle value) {
  return !py::isinstance<py::str>(value) && !py::isinstance<py::bytes>(value) &&
         !py::isinstance<py::anyset>(value) && py::isinstance<py::iterable>(value);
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

}  // namespace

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

std::optional<Dims> to_optional_dims(py::handle values, std::string_view what) {
  return values.is_none() ? std::nullopt : std::optional(to_dims(values, what));
}

DType to_dtype(py::handle value) {
  if (py::isinstance<py::str>(value)) return parse_dtype(value.cast<std::string>());
  return parse_dtype(
      py::module_::import("shardmesh._arrays").attr("dtype_name")(value).cast<std::string>());
}

std::optional<DType> to_optional_dtype(py::handle value) {
  return value.is_none() ? std::nullopt : std::optional(to_dtype(value));
}

Number to_element(py::handle value, std::string_view what) {
  const py::object number = py::module_::import("shardmesh._arrays").attr("as_number")(value, what);
  if (py::isinstance<py::float_>(number)) return number.cast<double>();
  if (!py::isinstance<py::int_>(number)) {
    return std::complex(number.attr("real").cast<double>(), number.attr("imag").cast<double>());
  }
  if (number < py::int_(INT64_MIN) || number > py::int_(UINT64_MAX)) {
    return py::float_(number).cast<double>();
  }
  if (number < py::int_(0)) return number.cast<std::int64_t>();
  return number.cast<std::uint64_t>();
}

bool is_list(py::handle value) {
  return py::isinstance<py::list>(value) || py::isinstance<py::tuple>(value);
}

View to_view(py::handle value, std::string_view what) {
  if (py::isinstance<DTensor>(value)) return value.cast<const DTensor&>();
  if (py::isinstance<Quantized>(value)) return value.cast<const Quantized&>();
  if (!py::isinstance<View>(value))
    refuse_type(value, what, "a DTensor (see distribute and pack) or a View");
  return value.cast<const View&>();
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

RelayoutOptions to_relayout_options(py::handle dtype, py::handle stream, py::handle max_scratch,
                                    bool native_collectives, bool fast_reductions) {
  return {to_optional_dtype(dtype), to_streams(stream),
          to_plan_options(max_scratch, native_collectives, fast_reductions)};
}

py::tuple to_tuple(const Dims& dims) {
  py::tuple tuple(dims.size());
  for (std::size_t d = 0; d < dims.size(); ++d) tuple[d] = py::int_(dims[d]);
  return tuple;
}

py::list to_list(const ShardRanges& ranges) {
  py::list dims;
  for (const std::vector<Range>& dim : ranges) {
    py::list pairs;
    for (const Range& range : dim) pairs.append(py::make_tuple(range.start, range.stop));
    dims.append(pairs);
  }
  return dims;
}

}  // namespace shardmesh::python
