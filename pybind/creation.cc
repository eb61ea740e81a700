// The functions that make DTensors, and their defaults.

#include "shardmesh/device/creation.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/pybind/number.h"
#include "shardmesh/pybind/resident.h"

namespace shardmesh::python {
namespace {

using DevicePtr = std::shared_ptr<DTensorDevice>;

struct OpenScope {
  std::optional<DefaultScope> scope;
};

std::uint64_t to_seed(py::handle seed) {
  return py::module_::import("shardmesh._arrays").attr("as_seed")(seed).cast<std::uint64_t>();
}

/// The arguments that every creation function takes.
struct Target {
  Target(std::string_view operation, Dims dims, const std::optional<Layout>& given,
         py::handle stream, DevicePtr owner)
      : shape(std::move(dims)), streams(to_streams(stream)), device(std::move(owner)) {
    if (given) {
      layout = *given;
    } else {
      layout = device ? device->default_layout(operation, std::ssize(shape))
                      : default_layout(operation, std::ssize(shape));
    }
  }

  Device& engine() const { return engine_of(device); }
  py::object make(const std::function<DTensor()>& create) const {
    return on(device, without_gil(std::cref(create)));
  }

  Dims shape;
  Layout layout;
  Streams streams;
  DevicePtr device;
};

using MaybeLayout = const std::optional<Layout>&;

Target to_target(std::string_view operation, py::handle shape, MaybeLayout layout,
                 py::handle stream, const DevicePtr& device) {
  return {operation, to_dims(shape, fmt::format("{}: shape", operation)), layout, stream, device};
}

py::object distribute_array(py::handle array, MaybeLayout layout, py::handle dtype,
                            py::handle stream, py::handle max_scratch, const DevicePtr& device) {
  const RelayoutOptions options = to_relayout_options(dtype, stream, max_scratch);
  const Tensor whole = to_tensor(array, options.streams, "distribute");
  const Target t("distribute", whole.shape(), layout, py::none(), device);
  return t.make([&] { return t.engine().distribute(whole, t.layout, options); });
}

using Plain = DTensor (*)(const Dims&, DType, const std::optional<Layout>&, const Streams&,
                          Device&);

void bind_plain(py::module_& module, const char* name, Plain create, const char* doc) {
  module.def(
      name,
      [name, create](py::handle shape, py::handle dtype, MaybeLayout layout, py::handle stream,
                     const DevicePtr& device) {
        const DType type = to_dtype(dtype);
        const Target t = to_target(name, shape, layout, stream, device);
        return t.make([&] { return create(t.shape, type, t.layout, t.streams, t.engine()); });
      },
      "shape"_a, "dtype"_a = "float32", "layout"_a = py::none(), py::kw_only(),
      "stream"_a = py::none(), "device"_a = py::none(), doc);
}

py::object make_full(py::handle shape, py::handle value, py::handle dtype, MaybeLayout layout,
                     py::handle stream, const DevicePtr& device) {
  const DType type = to_dtype(dtype);
  const Target t = to_target("full", shape, layout, stream, device);
  const Number number = to_element(value, "full: the value");
  return t.make([&] { return full(t.shape, number, type, t.layout, t.streams, t.engine()); });
}

py::object make_from_callback(py::handle callback, py::handle shape, py::handle dtype,
                              MaybeLayout layout, py::handle stream, const DevicePtr& device) {
  const DType type = to_dtype(dtype);
  const Target t = to_target("from_callback", shape, layout, stream, device);
  const ShardReader read = to_reader(callback, t.streams);
  return t.make(
      [&] { return from_callback(read, t.shape, type, t.layout, t.streams, t.engine()); });
}

py::object make_uniform(py::handle shape, py::handle dtype, MaybeLayout layout, py::handle seed,
                        py::handle low, py::handle high, py::handle stream,
                        const DevicePtr& device) {
  const DType type = to_dtype(dtype);
  const Target t = to_target("random_uniform", shape, layout, stream, device);
  if (high.is_none() && !is_float(type) && !is_complex(type)) {
    fail("random_uniform: {} has no natural range; give high", name(type));
  }
  const Uniform uniform{to_seed(seed), to_element(low, "random_uniform: low"),
                        high.is_none() ? 1 : to_element(high, "random_uniform: high")};
  return t.make(
      [&] { return random_uniform(t.shape, type, uniform, t.layout, t.streams, t.engine()); });
}

py::object make_normal(py::handle shape, py::handle dtype, MaybeLayout layout, py::handle seed,
                       double mean, double stddev, py::handle stream, const DevicePtr& device) {
  const DType type = to_dtype(dtype);
  const Target t = to_target("random_normal", shape, layout, stream, device);
  const Normal normal{to_seed(seed), mean, stddev};
  return t.make(
      [&] { return random_normal(t.shape, type, normal, t.layout, t.streams, t.engine()); });
}

}  // namespace

void bind_creation(py::module_& module) {
  const auto none = py::none();
  module.def("distribute", &distribute_array, "array"_a, "layout"_a = none, py::kw_only(),
             "dtype"_a = none, "stream"_a = none, "max_scratch"_a = none, "device"_a = none,
             "Copies each local device's shard out of a whole array.");
  bind_plain(
      module, "empty",
      [](const Dims& shape, DType dtype, MaybeLayout layout, const Streams& streams,
         Device& device) { return device.empty(shape, dtype, layout.value(), streams); },
      "A dense tensor that is not initialised.");
  bind_plain(module, "zeros", zeros, "A tensor of zeros, made shard by shard.");
  bind_plain(module, "ones", ones, "A tensor of ones, made shard by shard.");
  module.def("full", &make_full, "shape"_a, "value"_a, "dtype"_a = "float32", "layout"_a = none,
             py::kw_only(), "stream"_a = none, "device"_a = none,
             R"doc(
A tensor of one value, made shard by shard.

A value that the dtype cannot hold is refused, though a float is rounded. Under a pending sum or
product, the first device of each group holds the value and the others the identity.
)doc");
  module.def("from_callback", &make_from_callback, "callback"_a, "shape"_a, "dtype"_a = "float32",
             "layout"_a = none, py::kw_only(), "stream"_a = none, "device"_a = none,
             R"doc(
Calls callback with the shard_ranges of each distinct local shard that is not empty.

The array that it returns is copied, so it may be reused. Floats are cast to `dtype`.
)doc");
  module.def("random_uniform", &make_uniform, "shape"_a, "dtype"_a = "float32", "layout"_a = none,
             py::kw_only(), "seed"_a, "low"_a = 0, "high"_a = none, "stream"_a = none,
             "device"_a = none,
             R"doc(
Floats or integers in [low, high): the same bits in every layout and on every device.

For floats, high is 1 by default. Narrow floats are drawn in float32, and stay in the range
after rounding.

The generator is Philox4x32-10. Its key is the seed: one integer of 64 bits, or two of 32. Its
counter holds the kind of distribution and the number of a group of consecutive elements. A
group is four floats of up to 32 bits, or two float64s or integers.
)doc");
  module.def("random_normal", &make_normal, "shape"_a, "dtype"_a = "float32", "layout"_a = none,
             py::kw_only(), "seed"_a, "mean"_a = 0.0, "stddev"_a = 1.0, "stream"_a = none,
             "device"_a = none,
             R"doc(
Normal floats: the same bits in every layout and on every device.

They come from the Box-Muller transform, and reach 6.7 standard deviations, or 9.4 in float64.
The generator is that of `random_uniform`.
)doc");
  py::class_<OpenScope>(module, "DefaultScope", "This thread's default, until it is closed.")
      .def(py::init([](const Whereabouts& where) { return OpenScope{DefaultScope(where)}; }),
           "where"_a)
      .def("close", [](OpenScope& self) { self.scope.reset(); });
}

}  // namespace shardmesh::python
