// The functions that make DTensors, their defaults, and the iterator.

#include "shardmesh/device/creation.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/device/iterator.h"
#include "shardmesh/pybind/resident.h"

namespace shardmesh::python {
namespace {

using DevicePtr = std::shared_ptr<DTensorDevice>;

/// Carries Ctrl-C past the iterator, which would put off an ordinary exception.
struct Interrupt {
  std::exception_ptr cause;
};

struct OpenScope {
  std::optional<DefaultScope> scope;
};

Number to_number(py::handle value, std::string_view what) {
  const py::object number = py::module_::import("shardmesh._arrays").attr("as_number")(value, what);
  if (py::isinstance<py::float_>(number)) return number.cast<double>();
  if (!py::isinstance<py::int_>(number)) {
    return std::complex(number.attr("real").cast<double>(), number.attr("imag").cast<double>());
  }
  if (number < py::int_(INT64_MIN) || number > py::int_(UINT64_MAX)) {
    return py::float_(number).cast<double>();
  }
  if (number < py::int_(0)) return number.cast<std::int64_t>();
  return number.cast<std::uint64_t>();
}

std::uint64_t to_seed(py::handle seed) {
  return py::module_::import("shardmesh._arrays").attr("as_seed")(seed).cast<std::uint64_t>();
}

ShardReader to_reader(py::handle callback, const Streams& streams) {
  if (PyCallable_Check(callback.ptr()) == 0) {
    refuse_type(callback, "from_callback: callback", "a function of a shard's ranges");
  }
  return [kept = keep(py::reinterpret_borrow<py::object>(callback)),
          streams](const ShardRanges& ranges) {
    const HeldGil gil;
    return to_tensor((*kept)(to_list(ranges)), streams, "from_callback");
  };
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
  const RelayoutOptions options{dtype.is_none() ? std::nullopt : std::optional(to_dtype(dtype)),
                                to_streams(stream), to_plan_options(max_scratch, true, false)};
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
  const Number number = to_number(value, "full: the value");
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
  const Uniform uniform{to_seed(seed), to_number(low, "random_uniform: low"),
                        high.is_none() ? 1 : to_number(high, "random_uniform: high")};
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

template <class Call>
auto passing_interrupts(const Call& call) {
  const HeldGil gil;
  try {
    return call();
  } catch (const py::error_already_set& error) {
    if (error.matches(PyExc_Exception)) throw;
    throw Interrupt{std::current_exception()};  // NOLINT(bugprone-std-exception-baseclass)
  }
}

/// `source` returns None, or a list of arrays and of (shape, dtype, callback) tuples.
DistributedIterator::Source to_source(py::object source) {
  using Elements = std::vector<DistributedIterator::Element>;
  return [kept = keep(std::move(source))] {
    return passing_interrupts([&]() -> std::optional<Elements> {
      const py::object batch = (*kept)();
      if (batch.is_none()) return std::nullopt;
      Elements elements;
      for (const py::handle element : batch) {
        if (!py::isinstance<py::tuple>(element)) {
          elements.emplace_back(to_tensor(element, {}, "DistributedIterator"));
          continue;
        }
        const auto lazy = py::reinterpret_borrow<py::tuple>(element);
        elements.emplace_back(DistributedIterator::LazyArray{
            to_dims(lazy[0], "DistributedIterator: a shape"), to_dtype(lazy[1]),
            [read = to_reader(lazy[2], {})](const ShardRanges& ranges) {
              return passing_interrupts([&] { return read(ranges); });
            }});
      }
      return elements;
    });
  };
}

void bind_iterator(py::module_& module) {
  py::class_<DistributedIterator>(module, "FlatIterator", "DistributedIterator, on flat lists.")
      .def(py::init([](py::object source, py::handle prefetch) {
             return std::make_unique<DistributedIterator>(
                 to_source(std::move(source)),
                 to_integer(prefetch, "DistributedIterator: prefetch"));
           }),
           "source"_a, "prefetch"_a)
      .def("set_element_layouts", &DistributedIterator::set_element_layouts, "layouts"_a)
      .def("next", [](DistributedIterator& self) {
        try {
          return without_gil([&] { return self.next(); });
        } catch (const Interrupt& interrupt) {
          std::rethrow_exception(interrupt.cause);
        }
      });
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
             "A tensor of one value, made shard by shard.");
  module.def("from_callback", &make_from_callback, "callback"_a, "shape"_a, "dtype"_a = "float32",
             "layout"_a = none, py::kw_only(), "stream"_a = none, "device"_a = none,
             "Calls callback with the shard_ranges of each distinct local shard that is not empty, "
             "and copies the array that it returns.");
  module.def(
      "random_uniform", &make_uniform, "shape"_a, "dtype"_a = "float32", "layout"_a = none,
      py::kw_only(), "seed"_a, "low"_a = 0, "high"_a = none, "stream"_a = none, "device"_a = none,
      "Floats or integers in [low, high); for floats, high is 1 by default. The same bits in "
      "every layout and on every device.");
  module.def("random_normal", &make_normal, "shape"_a, "dtype"_a = "float32", "layout"_a = none,
             py::kw_only(), "seed"_a, "mean"_a = 0.0, "stddev"_a = 1.0, "stream"_a = none,
             "device"_a = none,
             "Normal floats: the same bits in every layout and on every device.");
  py::class_<OpenScope>(module, "DefaultScope", "This thread's default, until it is closed.")
      .def(py::init([](const Whereabouts& where) { return OpenScope{DefaultScope(where)}; }),
           "where"_a)
      .def("close", [](OpenScope& self) { self.scope.reset(); });
  bind_iterator(module);
}

}  // namespace shardmesh::python
