// Kernel packages, and map_shards.

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/kernels/launch.h"
#include "shardmesh/kernels/map_shards.h"
#include "shardmesh/kernels/package.h"
#include "shardmesh/pybind/bindings.h"
#include "shardmesh/pybind/kernels/values.h"

namespace shardmesh::python {
namespace {

using namespace kernels;  // NOLINT(google-build-using-namespace)

/// A kernel's result, which its holder may destroy.
struct ResidentTensor : DTensor {
  explicit ResidentTensor(DTensor tensor) : DTensor(std::move(tensor)) {}
};

/// `convert(value, what)` gives each value of a dict, which may be None.
template <class Convert>
auto to_map(py::handle values, std::string_view what, Convert convert) {
  std::map<std::string, decltype(convert(values, what))> result;
  if (values.is_none()) return result;
  if (!py::hasattr(values, "items")) refuse_type(values, what, "a dict by name");
  for (const auto item : py::dict(py::reinterpret_borrow<py::object>(values))) {
    if (!py::isinstance<py::str>(item.first)) refuse_type(item.first, what, "keyed by names");
    const auto key = item.first.cast<std::string>();
    result.emplace(key, convert(item.second, fmt::format("{}[{}]", what, quote(key))));
  }
  return result;
}

Scalar to_scalar(py::handle value, std::string_view what) {
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  return to_number(value, what);
}

Input to_input(py::handle value, std::string_view what) {
  if (py::isinstance<DTensor>(value)) return value.cast<const DTensor&>();
  if (py::isinstance<py::str>(value) || py::isinstance<py::int_>(value) ||
      py::isinstance<py::float_>(value) ||
      py::isinstance(value, py::module_::import("numpy").attr("generic"))) {
    return to_scalar(value, what);
  }
  return to_tensor(value, {}, what);
}

OutputSpec to_output(py::handle value, std::string_view what) {
  if (py::isinstance<DTensor>(value)) return {.tensor = value.cast<const DTensor&>()};
  if (py::isinstance<py::list>(value) || py::isinstance<py::tuple>(value)) {
    return {.shape = to_dims(value, what)};
  }
  if (!py::isinstance<py::dict>(value)) {
    refuse_type(value, what, "a DTensor, a shape, or a dict of shape and dtype");
  }
  OutputSpec spec;
  for (const auto item : value.cast<py::dict>()) {
    constexpr std::array<std::string_view, 2> kKeys = {"shape", "dtype"};
    if (choose("key of an output", std::string(py::str(item.first)), kKeys) == 0) {
      spec.shape = to_dims(item.second, what);
    } else {
      spec.dtype = to_dtype(item.second);
    }
  }
  return spec;
}

CallOptions to_options(py::handle attrs, py::handle args, py::handle outputs,
                       const std::optional<Mesh>& mesh, py::handle stream) {
  return {to_map(attrs, "attrs", to_scalar), to_map(args, "args", to_scalar),
          to_map(outputs, "outputs", to_output), mesh, to_streams(stream)};
}

py::dict call(const Package& package, py::handle inputs, py::handle attrs, py::handle args,
              py::handle outputs, std::string_view output, const std::optional<Mesh>& mesh,
              py::handle stream) {
  constexpr std::array<std::string_view, 2> kPlaces = {"host", "gpu"};
  const bool resident = choose("output", output, kPlaces) == 1;
  const Inputs given = to_map(inputs, "inputs", to_input);
  const CallOptions options = to_options(attrs, args, outputs, mesh, stream);
  py::dict results;
  for (const auto& result : without_gil([&] { return package(given, options); })) {
    const py::str key(result.first);
    const auto spec = options.outputs.find(result.first);
    if (spec != options.outputs.end() && spec->second.tensor) {
      results[key] = outputs[key];
    } else if (resident) {
      results[key] = ResidentTensor(result.second);
    } else {
      results[key] = to_numpy(without_gil([&] { return default_device().gather(result.second); }));
    }
  }
  return results;
}

py::list compile(const Package& package, py::handle inputs, py::handle attrs, py::handle args,
                 py::handle outputs, std::uint32_t capability, std::int64_t multiprocessors) {
  const Inputs given = to_map(inputs, "inputs", to_input);
  const CallOptions options = to_options(attrs, args, outputs, std::nullopt, py::none());
  py::list calls;
  for (const std::optional<AnyCall>& each :
       without_gil([&] { return package.compile(given, options, capability, multiprocessors); })) {
    calls.append(each ? to_object(*each) : py::none());
  }
  return calls;
}

std::vector<DTensor> map_arrays(const py::function& function, const py::tuple& arrays,
                                std::string_view rule, std::string_view reduce, py::handle whole) {
  std::vector<std::variant<DTensor, Tensor>> inputs;
  for (const py::handle array : arrays) {
    if (py::isinstance<DTensor>(array)) {
      inputs.emplace_back(array.cast<const DTensor&>());
    } else {
      inputs.emplace_back(to_tensor(array, {}, "map_shards"));
    }
  }
  const Rule parsed =
      Rule::parse(rule, parse_reduction(reduce), to_names(whole, "map_shards: whole"));
  const auto on_shard = [&](const std::vector<Tensor>& shards, const std::vector<double>& shares) {
    const HeldGil gil;
    std::vector<Tensor> results;
    for (const py::handle result :
         function(py::cast(shards, py::return_value_policy::copy), shares)) {
      results.push_back(to_tensor(result, {}, "map_shards: the function's result"));
    }
    return results;
  };
  return without_gil([&] { return map_weighed_shards(on_shard, inputs, parsed); });
}

void bind_resident(py::module_& module) {
  using Self = const ResidentTensor&;
  const auto dtype = [](Self self) { return name(self.dtype()); };
  const auto size = [](Self self) { return num_elements(self.shape()); };
  py::class_<ResidentTensor, DTensor>(module, "ResidentTensor", R"doc(
A kernel's result, on its GPUs. After `destroy()`, any use of it raises.
)doc")
      .def(
          "destroy", [](ResidentTensor& self) { self.destroy(); },
          "Gives up the memory, once queued work and any views are done with it.")
      .def_property_readonly(
          "destroyed", [](Self self) { return self.destroyed(); },
          "Whether destroy has been called.")
      .def_property_readonly(
          "buffer", [](Self self) { return Device::unpack(self); }, "The local components.")
      .def_property_readonly(
          "byte_offset", [](Self) { return 0; }, "Always 0: the data starts where its buffer does.")
      .def_property_readonly(
          "byte_length", [size](Self self) { return size(self) * size_of(self.dtype()); },
          "The size of the whole tensor in bytes.")
      .def_property_readonly("size", size, "The number of elements in the whole tensor.")
      .def_property_readonly("logical_dtype", dtype, "The same as dtype.")
      .def_property_readonly("storage_dtype", dtype,
                             "The same as dtype: no type is stored as another.")
      .def("__repr__", [](const py::object& self) -> py::object {
        if (self.cast<Self>().destroyed()) return py::str("<DTensor, destroyed>");
        return py::type::of<DTensor>().attr("__repr__")(self);
      });
}

}  // namespace

void bind_kernel_packages(py::module_& module) {
  bind_resident(module);
  py::class_<PackageOptions>(module, "_PackageOptions")
      .def(py::init<bool, std::optional<std::string>, std::optional<std::int64_t>>());
  const py::none none;
  py::class_<Package>(module, "Kernel", "A loaded kernel package.")
      .def_static("_read",
                  [](const std::string& origin, const py::function& read, const PackageOptions& o) {
                    const auto reader = [&](const std::string& path) {
                      return read(path).cast<std::optional<std::string>>();
                    };
                    return Package(origin, reader, o);
                  })
      .def_static("_open", [](const std::string& folder,
                              const PackageOptions& o) { return Package::open(folder, o); })
      .def_static("_builtin", &Package::builtin)
      .def_static("_builtin_names", &Package::builtin_names)
      .def_property_readonly("op_id", &Package::op_id, "The operation that its manifest names.")
      .def_property_readonly("version", &Package::version, "The version of the package.")
      .def("__call__", &call, "inputs"_a, py::kw_only(), "attrs"_a = none, "args"_a = none,
           "outputs"_a = none, "output"_a = "host", "mesh"_a = none, "stream"_a = none,
           R"doc(
Runs it on every shard, and returns a dict by name.

Names, dtypes and shapes are checked before any GPU work. Layouts are chosen as for
`map_shards`, except that the axes of a whole dimension go to no other.

Args:
    inputs: DTensors, host arrays and declared scalars. Nothing is converted, except that uint16
        is read as float16's bits. A GPU array must be packed or distributed first.
    attrs: Scalars that may have defaults.
    args: Scalars that are required.
    outputs: What the inputs leave open, as a shape or as a dict of "shape" and "dtype". Or a
        DTensor to fill, in any layout, which may be an input.
    output: "host" gives NumPy arrays. "gpu" gives DTensors, without waiting.
    mesh: Where it runs. The default is a GPU mesh of the tensors', or else this process's first
        GPU.
)doc")
      .def("compile", &compile, "inputs"_a, py::kw_only(), "attrs"_a = none, "args"_a = none,
           "outputs"_a = none, "compute_capability"_a = 90, "multiprocessors"_a = 132,
           "Each local device's kernel call, or None for an empty shard. It needs no GPU.")
      .def("__repr__", [](const Package& self) {
        return fmt::format("<Kernel {} version {}>", self.op_id(), self.version());
      });
  module.def("_write_digest", [](const std::string& folder, std::optional<std::int64_t> version) {
    write_digest(folder, version);
  });
  module.def("_refuse_webgpu", [](std::string_view origin) { refuse_webgpu(origin); });
  module.def("_map_shards", &map_arrays);
  module.def("dispose_shared_kernel_runtime", &dispose_shared_kernel_runtime, WithoutGil(),
             R"doc(
Waits for launched kernels, and drops the compiled source, loaded code and tuning.

Loaded packages stay valid. Unloading code waits for the whole GPU, so do not call it during a
graph's capture.
)doc");
  module.def(
      "runtime_stats",
      [] {
        const RuntimeStats s = kernel_runtime_stats();
        return py::dict("started"_a = s.started, "modules"_a = s.modules, "launches"_a = s.launches,
                        "tunings"_a = s.tunings, "compilations"_a = s.compilations);
      },
      "The counters of the runtime that all kernels share, since it last started.");
}

}  // namespace shardmesh::python
