// The module's entry point.

#include "shardmesh/core/fail.h"
#include "shardmesh/core/version.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {
namespace {

/// Pickle's protocols 0 and 1 would make an instance of pybind11's base class, which aborts.
void pickle_by_protocol_two(const py::handle type) {
  const py::handle object(reinterpret_cast<PyObject*>(&PyBaseObject_Type));
  const auto reduce = [object](py::handle self, int protocol) {
    return object.attr("__reduce_ex__")(self, std::max(protocol, 2));
  };
  type.attr("__reduce_ex__") =
      py::cpp_function(reduce, py::name("__reduce_ex__"), py::is_method(type));
}

/// Given an instance whose `__init__` has not run, pybind11 allocates memory and passes it on as if
/// it held an object. Nothing else calls this allocator.
void refuse_use_before_init(const py::handle type) {
  py::detail::get_type_info(reinterpret_cast<PyTypeObject*>(type.ptr()))->operator_new =
      [](std::size_t) -> void* {
    fail("this object has not been constructed; call its class, or its base's __init__, first");
  };
}

void guard_classes(const py::handle module) {
  const py::handle base = py::type::of<Tensor>().attr("__base__");
  for (const py::handle value : module.attr("__dict__").attr("values")()) {
    if (PyType_Check(value.ptr()) && PyObject_IsSubclass(value.ptr(), base.ptr()) == 1) {
      pickle_by_protocol_two(value);
      refuse_use_before_init(value);
    }
  }
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.doc() = "The C++ library behind shardmesh.";
  module.attr("__version__") = version();
  bind_errors();
  watch_interpreter();

  bind_mesh(module);
  bind_layout(module);
  bind_tensorflow(module);
  bind_notation(module);
  bind_tensors(module);
  bind_quantized(module);
  bind_views(module);
  bind_plan(module);
  bind_operations(module);
  bind_collectives(module);
  bind_cluster(module);
  bind_checkpoint(module);
  bind_sync(module);
  bind_dtensor_device(module);
  bind_creation(module);
  bind_iterator(module);
  bind_interop(module);
  bind_triton(module);
  bind_kernel_packages(module);
  guard_classes(module);
}

}  // namespace shardmesh::python
