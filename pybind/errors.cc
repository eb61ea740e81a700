// The library's exceptions, as those of shardmesh._errors.

#include "shardmesh/core/fail.h"
#include "shardmesh/pybind/bindings.h"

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
  } catch (const OutOfRange& error) {
    raise("OutOfRangeError", error);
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

}  // namespace

void refuse_type(py::handle value, std::string_view what, std::string_view wanted) {
  const py::object type = py::module_::import("shardmesh._errors").attr("ArgumentTypeError");
  py::set_error(
      type,
      fmt::format("{} must be {}, not {}", what, wanted, Py_TYPE(value.ptr())->tp_name).c_str());
  throw py::error_already_set();
}

void bind_errors() { py::register_local_exception_translator(translate); }

}  // namespace shardmesh::python
