#pragma once

#include "shardmesh/checkpoint/state.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {

/// A name from `shardmesh._checkpoint`.
py::object checkpoint_helper(const char* name);

/// What may stand for a tensor.
enum class Leaves : std::uint8_t { kViews, kLayouts };

/// Nested dicts, lists and tuples. `what` names the argument in errors.
State to_state(py::handle nested, std::string_view what, Leaves leaves);

/// The state that a load made from `given`. Containers keep their types where they can, and if
/// `in_place` they are updated. Views stay the objects that they were.
py::object from_state(const State& state, py::handle given, bool in_place);

}  // namespace shardmesh::python
