#pragma once

#include <utility>

#include "shardmesh/device/dtensor.h"
#include "shardmesh/notation/rules.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {

void bind_rules(py::module_& module);

/// A tensor's name. `what` names the argument in errors.
std::string to_name(py::handle key, std::string_view what);

/// A dict by name, whose values are of the Python class that `wanted` names.
template <class T>
std::map<std::string, T> to_named(py::handle values, std::string_view what, const char* wanted) {
  if (!py::hasattr(values, "keys")) refuse_type(values, what, "a dict by name");
  std::map<std::string, T> named;
  for (const py::handle key : values.attr("keys")()) {
    const std::string name = to_name(key, what);
    const py::object value = values[key];
    if (!py::isinstance<T>(value))
      refuse_type(value, std::string(what) + "['" + name + "']", wanted);
    named.emplace(name, value.cast<T>());
  }
  return named;
}

/// The tensors of a dict that the rules do not skip, and their layouts.
std::pair<py::dict, py::dict> apply_rules(std::string_view operation, py::handle tensors,
                                          const Rules& rules);

}  // namespace shardmesh::python
