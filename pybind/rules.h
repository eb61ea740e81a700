#pragma once

#include <utility>

#include "shardmesh/device/dtensor.h"
#include "shardmesh/notation/rules.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {

void bind_rules(py::module_& module);

/// A tensor's name. `what` names the argument in errors.
std::string to_name(py::handle key, std::string_view what);

/// The tensors of a dict that the rules do not skip, and their layouts.
std::pair<py::dict, py::dict> apply_rules(std::string_view operation, py::handle tensors,
                                          const Rules& rules);

}  // namespace shardmesh::python
