#pragma once

#include "shardmesh/device/number.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {

/// A Python or NumPy number, as the value of a tensor's elements.
Number to_element(py::handle value, std::string_view what);

}  // namespace shardmesh::python
