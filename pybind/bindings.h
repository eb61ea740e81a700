#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/device/options.h"
#include "shardmesh/device/view.h"
#include "shardmesh/pybind/gil.h"
#include "shardmesh/quantize/format.h"

/// What the binding files share. All of it needs the GIL unless it says otherwise.
namespace shardmesh::python {

namespace py = pybind11;
using namespace py::literals;  // NOLINT(google-build-using-namespace): "name"_a.

// One for each file.
void bind_errors();
void bind_mesh(py::module_& module);
void bind_layout(py::module_& module);
void bind_tensorflow(py::module_& module);  // After `bind_mesh` and `bind_layout`.
void bind_notation(py::module_& module);
void bind_plan(py::module_& module);
void bind_tensors(py::module_& module);
void bind_quantized(py::module_& module);
void bind_views(py::module_& module);  // After `bind_tensors` and `bind_quantized`.
void bind_operations(py::module_& module);
void bind_collectives(py::module_& module);
void bind_cluster(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_sync(py::module_& module);
void bind_dtensor_device(py::module_& module);
void bind_sparse(py::module_& module);  // `bind_dtensor_device` calls it.
void bind_creation(py::module_& module);
void bind_iterator(py::module_& module);
void bind_interop(py::module_& module);
void bind_triton(py::module_& module);
void bind_kernel_packages(py::module_& module);

// Arguments. `what` names one in errors, as in "relayout: max_scratch".

std::int64_t to_integer(py::handle value, std::string_view what);
Dims to_dims(py::handle values, std::string_view what);
std::optional<Dims> to_optional_dims(py::handle values, std::string_view what);
/// A name, or a NumPy, JAX or PyTorch dtype.
DType to_dtype(py::handle value);
std::optional<DType> to_optional_dtype(py::handle value);
/// Whether it is a list or a tuple.
bool is_list(py::handle value);
/// A View, a DTensor or a Quantized.
View to_view(py::handle value, std::string_view what);
/// One name, or several.
std::vector<std::string> to_names(py::handle value, std::string_view what);
/// None, a handle, a framework's stream, or a list of them.
Streams to_streams(py::handle value);
PlanOptions to_plan_options(py::handle max_scratch, bool native_collectives, bool fast_reductions);
RelayoutOptions to_relayout_options(py::handle dtype, py::handle stream, py::handle max_scratch,
                                    bool native_collectives = true, bool fast_reductions = false);
QuantizedOptions to_quantized_options(std::string_view operation, py::handle block,
                                      bool power_of_two, const std::optional<std::string>& recipe,
                                      py::handle precision, py::handle segments);
[[noreturn]] void refuse_type(py::handle value, std::string_view what, std::string_view wanted);

py::tuple to_tuple(const Dims& dims);
/// For each dimension, a list of (start, stop).
py::list to_list(const ShardRanges& ranges);

/// The relayout of a sparse tensor, or of one that belongs to a DTensorDevice; else a null object.
py::object relayout_special(py::handle tensor, py::handle layout, const RelayoutOptions& options);

// Arrays.

/// Views any array, through NumPy or DLPack, with no copy. Lists and scalars are converted.
Tensor to_tensor(py::handle array, const Streams& streams, std::string_view operation);
/// `callback` takes a shard's ranges, and returns an array.
std::function<Tensor(const ShardRanges&)> to_reader(py::handle callback, const Streams& streams);
/// A tensor's `__dlpack__`.
py::capsule to_capsule(const Tensor& tensor, py::handle stream, py::handle max_version,
                       py::handle dl_device, std::optional<bool> copy);
/// A NumPy view of a tensor in host memory.
py::object to_numpy(const Tensor& tensor);

/// Whether this process has every device of its tensors.
bool is_local(const View& view);
/// For a gather that the caller may not know of. It warns once.
void warn_if_collective(const View& view);

/// NumPy's `__array__`. `copied` says whether `array` is already a copy.
py::object as_array(const py::object& array, bool copied, const py::object& dtype,
                    std::optional<bool> copy);

}  // namespace shardmesh::python
