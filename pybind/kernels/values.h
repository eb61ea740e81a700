#pragma once

#include <string_view>

#include "shardmesh/kernels/call.h"
#include "shardmesh/pybind/bindings.h"

/// What the bindings of the kernels module share.
namespace shardmesh::python {

/// A TritonKernelCall or a TritonAutotunedKernelCall.
py::object to_object(const kernels::AnyCall& call);

/// A Python or NumPy bool, integer or float.
kernels::Number to_number(py::handle value, std::string_view what);

}  // namespace shardmesh::python
