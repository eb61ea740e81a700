// Part, Publisher and Subscriber.

#include "shardmesh/sync/sync.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/tensor/whole.h"
#include "shardmesh/pybind/bindings.h"
#include "shardmesh/pybind/torch_store.h"

namespace shardmesh::python {
namespace {

Part to_part(py::handle value, const Streams& streams, const std::string& what) {
  if (py::isinstance<Part>(value)) return value.cast<const Part&>();
  if (py::isinstance<DTensor>(value) || py::isinstance<Quantized>(value) ||
      py::isinstance<View>(value)) {
    return to_view(value, what);
  }
  // A list or a number would be copied, and the copy would never change.
  if (!py::hasattr(value, "__dlpack__") && !py::isinstance<Tensor>(value))
    refuse_type(value, what, "a DTensor, a view, an array, a Part or a list of Parts");
  return to_tensor(value, streams, what);
}

Parts to_parts(py::handle tensors, py::handle stream, std::string_view operation) {
  const py::object mapping = py::module_::import("collections.abc").attr("Mapping");
  if (!py::isinstance(tensors, mapping))
    refuse_type(tensors, fmt::format("{}: tensors", operation), "a dict, by name");
  const Streams streams = to_streams(stream);
  Parts parts;
  for (const py::handle key : tensors) {
    if (!py::isinstance<py::str>(key))
      refuse_type(key, fmt::format("{}: a name", operation), "text");
    const std::string name = py::reinterpret_borrow<py::str>(key);
    const std::string what = fmt::format("{}: {}", operation, quote(name));
    const py::object value = tensors[key];
    for (const py::handle each : is_list(value) ? value : py::make_tuple(value))
      parts.emplace(name, to_part(each, streams, what));
  }
  return parts;
}

SyncOptions to_sync_options(const py::object& directory, const py::object& store,
                            std::optional<int> rank, std::optional<int> size, double timeout,
                            bool verify) {
  SyncOptions options{.rank = rank, .size = size, .timeout = timeout, .verify = verify};
  if (!directory.is_none())
    options.directory = py::bytes(py::module_::import("os").attr("fsencode")(directory));
  if (!store.is_none()) options.store = wrap_torch_store(store);
  return options;
}

/// A tensor of which this process has the shard at `position`, whatever the mesh's devices are. It
/// holds no reference to the memory.
DTensor borrow_shard(std::uintptr_t address, py::handle dtype, Dims strides, std::optional<int> gpu,
                     const Layout& layout, const Dims& shape,
                     std::optional<std::int64_t> position) {
  const DType type = to_dtype(dtype);
  if (!position) return assemble(shape, type, layout, {}, {});
  const TensorForm form{layout.shard_shape(shape, *position), std::move(strides),
                        gpu ? Memory::gpu(*gpu) : Memory::host()};
  const Tensor shard(reinterpret_cast<void*>(address), type, form);  // NOLINT(*-int-to-ptr)
  return assemble(shape, type, layout, {shard}, {{*position, gpu.value_or(0)}});
}

py::object named_tuple(const char* module, const char* name) {
  return py::module_::import(module).attr(name);
}

template <class Side>
void bind_side(py::class_<Side>& type) {
  type.def("close", &Side::close, WithoutGil(), "Ends its connections, and lets go of the tensors.")
      .def("__enter__", [](py::object self) { return self; })
      .def("__exit__", [](Side& self, const py::args&) { without_gil([&] { self.close(); }); });
}

void bind_publisher(py::module_& module) {
  py::class_<Publisher> type(module, "Publisher", R"doc(
Offers versions of named tensors.

Args:
    tensors: By name, only what this rank holds. A value is a DTensor, a View, an array, a
        `Part`, or a list of those.
    directory: Where subscribers find it. Each publisher needs its own.
    store: One of PyTorch's stores, in place of a directory.
    dtype: Floating-point tensors are published as if cast to it. Without it, the narrower end's
        dtype travels.
    rank: This process's place among the `size` that publish together. The default is its place
        in its job.
    timeout: Seconds, for calls that give none.
    verify: Compares checksums of the source and the destination in every pull. Values are
        checked before they are quantised.
    address: The name or address at which other hosts reach this one.
)doc");
  type.def(py::init([](py::handle tensors, const py::object& directory, const py::object& store,
                       py::handle dtype, std::optional<int> rank, std::optional<int> size,
                       double timeout, bool verify, const std::optional<std::string>& address,
                       py::handle stream) {
             Parts parts = to_parts(tensors, stream, "Publisher");
             const SyncOptions options =
                 to_sync_options(directory, store, rank, size, timeout, verify);
             const PublisherOptions own{to_optional_dtype(dtype), address.value_or("")};
             return without_gil([&] { return Publisher(std::move(parts), options, own); });
           }),
           "tensors"_a, py::kw_only(), "directory"_a = py::none(), "store"_a = py::none(),
           "dtype"_a = py::none(), "rank"_a = py::none(), "size"_a = py::none(),
           "timeout"_a = 300.0, "verify"_a = false, "address"_a = py::none(),
           "stream"_a = py::none())
      .def(
          "publish",
          [](Publisher& self, py::handle version, std::optional<int> wait_for,
             std::optional<double> timeout, bool snapshot, const py::object& keep_waiting,
             py::handle stream) {
            PublishOptions options{wait_for, timeout, snapshot, nullptr, to_streams(stream)};
            if (!keep_waiting.is_none()) {
              options.keep_waiting = [&] {
                const HeldGil gil;
                return static_cast<bool>(py::bool_(keep_waiting()));
              };
            }
            const std::int64_t number = to_integer(version, "publish: version");
            const SyncReport report = without_gil([&] { return self.publish(number, options); });
            std::vector<std::string> failed;
            for (const auto& entry : report.failed) failed.push_back(entry.first);
            return named_tuple("shardmesh._sync", "SyncReport")(report.version, report.delivered,
                                                                failed, report.failed);
          },
          "version"_a, py::kw_only(), "wait_for"_a = py::none(), "timeout"_a = py::none(),
          "snapshot"_a = false, "keep_waiting"_a = py::none(), "stream"_a = py::none(),
          R"doc(
Offers the tensors, waits for subscribers, and reports who got them. All ranks call it.

It also returns at the timeout, so check the report. The tensors may change once it returns.

Args:
    wait_for: How many subscribers to wait for, 1 by default. It also waits for all that have
        begun.
    snapshot: Copies the tensors, on their own devices and in the published dtype, and returns
        at once. The copy stays on offer until the next call. An old snapshot is kept while
        someone reads it. There are at most two, so a call may wait for the readers of the
        oldest.
)doc")
      .def(
          "set_tensors",
          [](Publisher& self, py::handle tensors, py::handle stream) {
            Parts parts = to_parts(tensors, stream, "Publisher");
            without_gil([&] { self.set_tensors(std::move(parts)); });
          },
          "tensors"_a, py::kw_only(), "stream"_a = py::none(), "For later calls.");
  bind_side(type);
}

void bind_subscriber(py::module_& module) {
  py::class_<Subscriber> type(module, "Subscriber", R"doc(
Fills tensors from a Publisher's.

`directory`, `store`, `rank`, `size`, `timeout` and `verify` are as for `Publisher`.

Args:
    tensors: As for `Publisher`, in any floating-point dtype, or Quantized. Names whose tensors
        are the same memory are tied, and one of them is enough. A Quantized is filled whole,
        though its rows or columns may come from several names.
    name: What reports call it. It is the same on all its ranks, and unique by default.
    max_scratch: The memory in which values wait to be quantised. The default is 256 MiB, or the
        largest shard if that is more.
)doc");
  type.def(py::init([](py::handle tensors, const py::object& directory, const py::object& store,
                       const std::optional<std::string>& name, std::optional<int> rank,
                       std::optional<int> size, double timeout, bool verify, py::handle max_scratch,
                       py::handle stream) {
             Parts parts = to_parts(tensors, stream, "Subscriber");
             const SyncOptions options =
                 to_sync_options(directory, store, rank, size, timeout, verify);
             SubscriberOptions own{name.value_or("")};
             if (!max_scratch.is_none())
               own.max_scratch = to_integer(max_scratch, "Subscriber: max_scratch");
             return without_gil([&] { return Subscriber(std::move(parts), options, own); });
           }),
           "tensors"_a, py::kw_only(), "directory"_a = py::none(), "store"_a = py::none(),
           "name"_a = py::none(), "rank"_a = py::none(), "size"_a = py::none(), "timeout"_a = 300.0,
           "verify"_a = false, "max_scratch"_a = py::none(), "stream"_a = py::none())
      .def("poll", &Subscriber::poll, WithoutGil(), "The version on offer now, or None.")
      .def(
          "published",
          [](Subscriber& self, std::optional<double> timeout) {
            const py::object info = named_tuple("shardmesh._checkpoint", "TensorInfo");
            py::dict all;
            for (const auto& [key, tensor] : without_gil([&] { return self.published(timeout); }))
              all[py::str(key)] = info(to_tuple(tensor.shape), name(tensor.dtype));
            return all;
          },
          py::kw_only(), "timeout"_a = py::none(),
          "Waits for an offer, and gives the shape and dtype of each of its tensors.")
      .def(
          "pull",
          [](Subscriber& self, std::optional<double> timeout, std::optional<std::int64_t> version,
             std::optional<bool> verify, py::handle stream) {
            const PullOptions options{timeout, version, verify, to_streams(stream)};
            return without_gil([&] { return self.pull(options); });
          },
          py::kw_only(), "timeout"_a = py::none(), "version"_a = py::none(),
          "verify"_a = py::none(), "stream"_a = py::none(),
          R"doc(
Waits for a new offer, and returns its version once all of this subscriber's ranks hold it.

Missing names, other shapes and gaps in the published boxes are listed in one error, before
anything is written. The first pull makes a plan, which lasts until either side's layout
changes.

Args:
    version: Waits for this one, and takes it even if the tensors hold it already.
)doc")
      .def(
          "set_tensors",
          [](Subscriber& self, py::handle tensors, bool same_values, py::handle stream) {
            Parts parts = to_parts(tensors, stream, "Subscriber");
            without_gil([&] { self.set_tensors(std::move(parts), same_values); });
          },
          "tensors"_a, py::kw_only(), "same_values"_a = false, "stream"_a = py::none(),
          "For later pulls.")
      .def(
          "stats",
          [](const Subscriber& self) {
            const SubscriberStats stats = self.stats();
            py::dict all("plans"_a = stats.plans);
            for (const auto& [link, bytes] : stats.bytes_by_link)
              all[py::str("bytes_by_" + link)] = bytes;
            return all;
          },
          "The plans that this process has made, and the bytes that each link has brought it.")
      .def_property_readonly("version", &Subscriber::version,
                             "The version that the tensors hold, or None.")
      .def_property_readonly("name", &Subscriber::name, "As publishers report it.");
  bind_side(type);
}

}  // namespace

void bind_sync(py::module_& module) {
  py::class_<Part>(module, "Part", "An array that is one box of a larger tensor.")
      .def(py::init([](py::handle box, py::handle shape, py::handle start, py::handle stream) {
             return Part(to_part(box, to_streams(stream), "Part: box"),
                         to_dims(shape, "Part: shape"), to_dims(start, "Part: start"));
           }),
           "box"_a, "shape"_a, "start"_a, py::kw_only(), "stream"_a = py::none())
      .def_property_readonly(
          "shape", [](const Part& part) { return to_tuple(part.shape); }, "That of the whole.")
      .def_property_readonly(
          "start", [](const Part& part) { return to_tuple(part.start); },
          "The index in the whole of the box's first element.");
  bind_publisher(module);
  bind_subscriber(module);
  module.def("borrow_shard", &borrow_shard);
  module.def(
      "on_own_device",
      [](py::handle array, py::handle stream) {
        const Tensor tensor = to_tensor(array, to_streams(stream), "on_own_device");
        return on_own_device("on_own_device", *Session::current(), tensor);
      },
      "array"_a, "stream"_a = py::none());
}

}  // namespace shardmesh::python
