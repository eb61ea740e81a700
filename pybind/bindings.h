#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/device/options.h"
#include "shardmesh/device/tensor.h"
#include "shardmesh/pybind/gil.h"

/// What the binding files share. All of it needs the GIL unless it says otherwise.
namespace shardmesh::python {

namespace py = pybind11;
using namespace py::literals;  // NOLINT(google-build-using-namespace): "name"_a.

// One for each file.
void bind_values(py::module_& module);
void bind_plan(py::module_& module);
void bind_tensors(py::module_& module);
void bind_operations(py::module_& module);
void bind_cluster(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_dtensor_device(py::module_& module);
void bind_interop(py::module_& module);

// Arguments. `what` names one in errors, as in "relayout: max_scratch".

std::int64_t to_integer(py::handle value, std::string_view what);
Dims to_dims(py::handle values, std::string_view what);
/// A name, or a NumPy, JAX or PyTorch dtype.
DType to_dtype(py::handle value);
/// One name, or several.
std::vector<std::string> to_names(py::handle value, std::string_view what);
/// None, a handle, a framework's stream, or a list of them.
Streams to_streams(py::handle value);
PlanOptions to_plan_options(py::handle max_scratch, bool native_collectives, bool fast_reductions);
[[noreturn]] void refuse_type(py::handle value, std::string_view what, std::string_view wanted);

py::tuple to_tuple(const Dims& dims);
/// For each dimension, a list of (start, stop).
py::list to_list(const ShardRanges& ranges);

/// The relayout of a sparse tensor, or of one that belongs to a DTensorDevice; else a null object.
py::object relayout_special(py::handle tensor, py::handle layout, const RelayoutOptions& options);

/// Keeps a Python object alive from C++; the last copy may be dropped on any thread.
std::shared_ptr<py::object> keep(py::object object);

// Arrays.

/// Views any array, through NumPy or DLPack, with no copy. Lists and scalars are converted.
Tensor to_tensor(py::handle array, const Streams& streams, std::string_view operation);
/// A NumPy view of a tensor in host memory.
py::object to_numpy(const Tensor& tensor);

}  // namespace shardmesh::python
