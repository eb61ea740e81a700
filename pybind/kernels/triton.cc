// Kernel calls, under the names of jaxlib's Triton module.

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/kernels/call_proto.h"
#include "shardmesh/kernels/launch.h"
#include "shardmesh/kernels/sharded_call.h"
#include "shardmesh/kernels/xla.h"
#include "shardmesh/pybind/bindings.h"
#include "shardmesh/pybind/kernels/values.h"

namespace shardmesh::python {
namespace {

using namespace kernels;  // NOLINT(google-build-using-namespace)

/// pybind11 would turn the variant itself into a Python number.
struct OpaqueParameter {
  Parameter value;
};

/// A call, and what launching it on DTensors has cached.
template <class Call>
struct Launchable {
  explicit Launchable(const Call& call) : call(call), sharded(AnyCall(call)) {}

  Call call;
  ShardedCall sharded;
};
using Plain = Launchable<KernelCall>;
using Tuned = Launchable<AutotunedCall>;

py::tuple unpack_named(const NamedCall& named) {
  return py::make_tuple(to_object(named.call), named.name, py::bytes(named.metadata));
}

void launch_on(const ShardedCall& call, const py::args& arrays, py::handle stream) {
  const Streams streams = to_streams(stream);
  std::vector<DTensor> tensors;
  tensors.reserve(arrays.size());
  for (const py::handle array : arrays) {
    py::detail::make_caster<DTensor> caster;
    if (!array.is_none() && caster.load(array, false)) {
      tensors.push_back(py::detail::cast_op<const DTensor&>(caster));
    } else {
      tensors.emplace_back(to_tensor(array, streams, "launch"));
    }
  }
  without_gil([&] { call.launch(tensors, streams); });
}

ShardedCall sharded_call(const py::function& build, bool strided) {
  const auto ask = [kept = keep(build)](const Shard& shard) -> std::optional<AnyCall> {
    const HeldGil gil;
    const py::object call = (*kept)(py::cast(shard, py::return_value_policy::copy));
    if (call.is_none()) return std::nullopt;
    if (py::isinstance<Plain>(call)) return call.cast<const Plain&>().call;
    if (!py::isinstance<Tuned>(call)) {
      refuse_type(call, "ShardedCall: what build returns", "a kernel call or None");
    }
    return call.cast<const Tuned&>().call;
  };
  return ShardedCall(ask, strided);
}

template <class Class>
void add_call_methods(Class bound) {
  using Self = const typename Class::type&;
  bound
      .def(
          "to_proto",
          [](Self self, std::string_view name, const py::bytes& metadata) {
            return py::bytes(to_proto(self.call, name, std::string_view(metadata)));
          },
          "name"_a, "metadata"_a, "The call's bytes, not compressed.")
      .def(
          "launch",
          [](Self self, const py::args& arrays, py::handle stream) {
            launch_on(self.sharded, arrays, stream);
          },
          "stream"_a = py::none(), "Queues the call on GPU arrays, or on each shard of DTensors.");
}

void bind_calls(py::module_& module) {
  using U32 = std::uint32_t;
  py::class_<Kernel>(module, "TritonKernel", R"doc(
Compiled code, and the size of its blocks.

A `cubin` is used on a GPU of its compute capability. Otherwise the driver assembles the PTX.
)doc")
      .def(py::init([](std::string name, U32 num_warps, U32 num_ctas, U32 shared, std::string ptx,
                       std::string ttir, std::int32_t capability, std::optional<U32> scratch,
                       std::optional<U32> align, const py::bytes& cubin) {
             const Code code({std::move(name), std::move(ptx), std::move(ttir),
                              static_cast<U32>(capability), cubin});
             return Kernel{code, num_warps, num_ctas, shared, scratch, align};
           }),
           "kernel_name"_a, "num_warps"_a, "num_ctas"_a, "shared_mem_bytes"_a, "ptx"_a, "ttir"_a,
           "compute_capability"_a, "global_scratch_size"_a = py::none(),
           "global_scratch_align"_a = py::none(), py::kw_only(), "cubin"_a = py::bytes())
      .def_property_readonly(
          "kernel_name", [](const Kernel& k) { return k.code->entry; },
          "The name of the entry point.")
      .def_property_readonly(
          "ptx", [](const Kernel& k) { return k.code->ptx; }, "Its PTX text.")
      .def_readonly("num_warps", &Kernel::num_warps, "Warps in a block.")
      .def_readonly("num_ctas", &Kernel::num_ctas, "Blocks in a cluster.")
      .def_readonly("shared_mem_bytes", &Kernel::shared_mem_bytes,
                    "Dynamic shared memory for each block.");

  const py::class_<OpaqueParameter> parameter(module, "TritonParameter", "A kernel's argument.");
  module.def(
      "create_array_parameter",
      [](std::uint64_t bytes_to_zero, std::uint64_t divisibility) {
        return OpaqueParameter{ArrayParameter{bytes_to_zero, divisibility}};
      },
      "bytes_to_zero"_a, "ptr_divisibility"_a, "A pointer to the next buffer.");
  module.def(
      "create_scalar_parameter",
      [](py::handle value, std::string_view dtype) {
        return OpaqueParameter{
            scalar_parameter(to_number(value, "create_scalar_parameter: the value"), dtype)};
      },
      "value"_a, "dtype"_a, "A bool (i1), an int (i32, u32, i64, u64) or a float (fp32, fp64).");
  module.def(
      "create_tma_descriptor_parameter",
      [](U32 elem_type, U32 swizzle, std::vector<std::uint64_t> shape,
         std::vector<std::uint64_t> strides, std::vector<U32> block_shape, U32 oob_fill) {
        return OpaqueParameter{TmaParameter{elem_type, swizzle, std::move(shape),
                                            std::move(strides), std::move(block_shape), oob_fill}};
      },
      "elem_type"_a, "swizzle"_a, "shape"_a, "strides"_a, "block_shape"_a, "oob_fill"_a,
      "A tensor map of the next buffer. The lists are outermost first, and count elements.");

  add_call_methods(py::class_<Plain>(module, "TritonKernelCall", "One launch of a kernel.")
                       .def(py::init([](const Kernel& kernel, U32 x, U32 y, U32 z,
                                        const std::vector<OpaqueParameter>& parameters) {
                              KernelCall call{kernel, {x, y, z}};
                              for (const OpaqueParameter& each : parameters)
                                call.parameters.push_back(each.value);
                              return Plain(call);
                            }),
                            "kernel"_a, "grid_x"_a, "grid_y"_a, "grid_z"_a, "parameters"_a)
                       .def_property_readonly(
                           "kernel", [](const Plain& self) { return self.call.kernel; },
                           "The TritonKernel that it launches.")
                       .def_property_readonly(
                           "grid",
                           [](const Plain& self) {
                             return to_tuple({self.call.grid.begin(), self.call.grid.end()});
                           },
                           "The size of the grid in x, y and z."));
  add_call_methods(
      py::class_<Tuned>(module, "TritonAutotunedKernelCall",
                        R"doc(
Candidates, of which the fastest runs.

It is tuned at the first launch for each model of GPU and set of integer arguments, and that
launch waits for the GPU. The candidates run on the real buffers. Each alias's input is then
restored from a host copy, after a failure too; `from_jit` restores every tensor.
)doc")
          .def(py::init([](std::string name,
                           const std::vector<std::pair<Plain, std::string>>& configs,
                           const std::vector<std::tuple<U32, U32, std::uint64_t>>& aliases) {
                 AutotunedCall call{std::move(name)};
                 for (const auto& [each, text] : configs) call.configs.push_back({each.call, text});
                 for (const auto& [in, out, size] : aliases)
                   call.aliases.push_back({in, out, size});
                 return Tuned(call);
               }),
               "name"_a, "calls_and_descriptions"_a, "input_output_aliases"_a));

  module.def(
      "from_proto",
      [](const py::bytes& data) { return unpack_named(from_proto(std::string_view(data))); },
      "data"_a, "The call, name and metadata in the bytes of to_proto.");
  module.def(
      "from_opaque",
      [](const py::bytes& data) { return unpack_named(from_opaque(std::string_view(data))); },
      "opaque"_a, "The call, name and metadata in compressed bytes.");
  module.def(
      "get_serialized_metadata",
      [](const py::bytes& opaque) {
        return py::bytes(get_serialized_metadata(std::string_view(opaque)));
      },
      "opaque"_a, "The metadata in compressed bytes.");
}

void bind_shards(py::module_& module) {
  using View = const ShardView&;
  py::class_<ShardView>(module, "ShardView", "What one device holds of one tensor.")
      .def_property_readonly(
          "dtype", [](View v) { return name(v.dtype); },
          "The name of its element type, such as 'bfloat16'.")
      .def_property_readonly(
          "shape", [](View v) { return to_tuple(v.shape); }, "The shape of the shard.")
      .def_property_readonly(
          "strides", [](View v) { return to_tuple(v.strides); }, "In elements.")
      .def_property_readonly(
          "global_shape", [](View v) { return to_tuple(v.global_shape); },
          "The shape of the whole tensor.")
      .def_property_readonly("size", &ShardView::size, "The number of elements in the shard.")
      .def_property_readonly("span_bytes", &ShardView::span_bytes,
                             "From its first element to the end of its last.")
      .def_readonly("aligned", &ShardView::aligned, "Whether its address is a multiple of 16.")
      .def_property_readonly(
          "offset",
          [](View v) {
            Dims offset(v.shape.size());
            for (std::size_t d = 0; d < offset.size(); ++d) offset[d] = v.offset(d);
            return to_tuple(offset);
          },
          "The global index of its first element. Raises if a dimension has several ranges.")
      .def_property_readonly(
          "ranges", [](View v) { return to_list(v.ranges); },
          "For each dimension, the global (start, stop) ranges that it holds.");

  py::class_<Shard>(module, "Shard", "One device's share of a launch: a view of each tensor.")
      .def(py::init([](const py::iterable& arrays, std::uint32_t compute_capability) {
             Shard shard{.compute_capability = compute_capability};
             for (const py::handle array : arrays) {
               shard.tensors.push_back(ShardView::whole(to_dims(array.attr("shape"), "shape"),
                                                        to_dtype(array.attr("dtype"))));
             }
             return shard;
           }),
           "arrays"_a, "compute_capability"_a,
           "Whole, dense arrays: anything with shape and dtype.")
      .def_readonly("position", &Shard::position, "Its device's position in the mesh.")
      .def_readonly("compute_capability", &Shard::compute_capability, "Of its GPU: 90 for 9.0.")
      .def("__len__", [](const Shard& shard) { return shard.tensors.size(); })
      .def("__getitem__", [](const Shard& shard, py::handle key) {
        if (py::isinstance<py::str>(key)) {
          fail(
              "a Shard is indexed by a tensor's number; for the argument {}, take a second "
              "parameter, as in lambda shard, known",
              quote(key.cast<std::string>()));
        }
        const std::int64_t index = to_integer(key, "a Shard's index");
        const std::int64_t count = std::ssize(shard.tensors);
        if (index < -count || index >= count) throw py::index_error("there is no such tensor");
        return shard.tensors[index < 0 ? index + count : index];
      });

  py::class_<ShardedCall>(module, "ShardedCall", "A kernel call for each shard, built once.")
      .def(py::init(&sharded_call), "build"_a, py::kw_only(), "strided"_a = false)
      .def("launch", &launch_on, "stream"_a = py::none(), "Queues each local device's call.");
}

}  // namespace

py::object to_object(const AnyCall& call) {
  if (const auto* plain = std::get_if<KernelCall>(&call)) return py::cast(Plain(*plain));
  return py::cast(Tuned(std::get<AutotunedCall>(call)));
}

Number to_number(py::handle value, std::string_view what) {
  if (py::isinstance<py::bool_>(value)) return value.is(py::bool_(true));
  if (py::isinstance<py::float_>(value)) return PyFloat_AsDouble(value.ptr());
  if (py::isinstance(value, py::module_::import("numpy").attr("generic"))) {
    const py::object item = value.attr("item")();
    if (!py::type::of(item).is(py::type::of(value))) return to_number(item, what);
  }
  if (!py::isinstance<py::int_>(value)) refuse_type(value, what, "a bool, an int or a float");
  const std::uint64_t large = PyLong_AsUnsignedLongLong(value.ptr());
  if (PyErr_Occurred() == nullptr && large > INT64_MAX) return large;
  PyErr_Clear();
  return to_integer(value, what);
}

void bind_triton(py::module_& module) {
  bind_calls(module);
  bind_shards(module);
  module.def("get_compute_capability", &get_compute_capability, "device"_a, WithoutGil(),
             "10 * major + minor, for the GPU with that CUDA number.");
  module.def(
      "get_arch_details",
      [](int /*device*/) -> std::string {
        throw Unavailable("get_arch_details: Not a HIP GPU; use get_compute_capability");
      },
      "device"_a, "The name of a ROCm architecture, so on CUDA it always raises.");
  module.def(
      "get_custom_call",
      [] {
        return py::capsule(reinterpret_cast<void*>(xla_custom_call), "xla._CUSTOM_CALL_TARGET");
      },
      "XLA's legacy entry point, to register with api_version=0.");
  module.def(
      "registrations",
      [] {
        const XlaHandlers handlers = xla_handlers();
        return py::dict("shardmesh_triton_kernel_call_ffi"_a =
                            py::dict("initialize"_a = py::capsule(handlers.initialize),
                                     "execute"_a = py::capsule(handlers.execute)));
      },
      "XLA's FFI entry points by target name, to register with api_version=1.");
}

}  // namespace shardmesh::python
