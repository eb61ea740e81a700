// The operations on DTensors.

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/counters.h"
#include "shardmesh/device/shardmesh.h"
#include "shardmesh/pybind/bindings.h"
#include "shardmesh/pybind/rules.h"

namespace shardmesh::python {
namespace {

template <class T>
T to_value(py::handle value, std::string_view operation, const char* role, const char* wanted) {
  py::detail::make_caster<T> caster;
  if (value.is_none() || !caster.load(value, false))
    refuse_type(value, fmt::format("{}: {}", operation, role), wanted);
  return py::detail::cast_op<const T&>(caster);
}

template <>
View to_value<View>(py::handle value, std::string_view operation, const char* role,
                    const char* wanted) {
  py::detail::make_caster<DTensor> caster;
  if (!value.is_none() && caster.load(value, false))
    return py::detail::cast_op<const DTensor&>(caster);
  if (py::isinstance<Quantized>(value)) return value.cast<const Quantized&>();
  if (!py::isinstance<View>(value))
    refuse_type(value, fmt::format("{}: {}", operation, role), wanted);
  return value.cast<const View&>();
}

/// One DTensor or View, a list or a dict of them; other arguments and the results take the same
/// structure.
class Batch {
 public:
  Batch(std::string_view operation, py::handle given) : operation_(operation), given_(given) {
    if (py::isinstance<py::dict>(given)) {
      // Ranks may have filled their dicts in different orders.
      const py::module_ builtins = py::module_::import("builtins");
      keys_ = builtins.attr("sorted")(given, "key"_a = builtins.attr("repr"));
    }
    tensors = match<View>(given, "a source", "a DTensor (see distribute and pack) or a View");
  }

  /// A value for each tensor. With `one_for_all`, a lone value serves a whole list or dict.
  template <class T>
  std::vector<T> match(py::handle values, const char* role, const char* wanted,
                       bool one_for_all = false) const {
    const auto convert = [&](py::handle value) {
      return to_value<T>(value, operation_, role, wanted);
    };
    if (!keys_ && !is_list(given_)) return {convert(values)};
    if (one_for_all && py::isinstance<T>(values))
      return std::vector<T>(tensors.size(), convert(values));
    if (keys_ ? !py::isinstance<py::dict>(values) : !is_list(values)) {
      refuse_type(values, fmt::format("{}: what goes with the tensors", operation_),
                  keys_ ? "a dict" : "a list");
    }
    std::vector<T> result;
    if (!keys_) {
      for (const py::handle value : values) result.push_back(convert(value));
      return result;
    }
    for (const py::handle key : values.attr("keys")() ^ given_.attr("keys")()) {
      fail("{}: the key {} is in only one of the dicts; give both the same keys", operation_,
           py::repr(key).cast<std::string>());
    }
    for (const py::handle key : keys_) result.push_back(convert(values[key]));
    return result;
  }

  /// Makes ranks disagree if their dicts' keys do.
  void name(PlanOptions& options) const {
    if (!keys_) return;
    std::vector<std::string> names;
    for (const py::handle key : keys_) names.push_back(py::repr(key));
    name_tensors(options, std::move(names));
  }

  /// Runs `work` without the GIL. An error in some of a dict's tensors starts with their keys.
  template <class Work>
  auto run(Work work) const {
    try {
      return without_gil(work);
    } catch (const BatchError& error) {
      if (!keys_) throw;
      std::vector<std::string> names;
      for (const std::size_t t : error.tensors()) names.push_back(py::repr(keys_[py::int_(t)]));
      fail("{}: {}", fmt::join(names, " and "), error.what());
    }
  }

  template <class Result>
  py::object restructure(std::vector<Result> results) const {
    if (!keys_ && !is_list(given_)) return py::cast(std::move(results[0]));
    const py::list list = py::cast(std::move(results));
    if (!keys_)
      return py::isinstance<py::tuple>(given_) ? py::object(py::tuple(list)) : py::object(list);
    py::dict dict;
    for (const py::handle key : given_) dict[key] = py::none();
    for (std::size_t i = 0; i < list.size(); ++i) dict[keys_[py::int_(i)]] = list[i];
    return dict;
  }

  std::vector<View> tensors;

 private:
  std::string_view operation_;
  py::handle given_;
  py::object keys_;
};

py::object relayout_batch(py::handle tensors, py::handle layout, py::handle dtype,
                          const py::object& out, py::handle stream, py::handle max_scratch,
                          bool native_collectives, bool fast_reductions) {
  if (py::isinstance<Rules>(layout)) {
    const auto [kept, layouts] = apply_rules("relayout", tensors, layout.cast<Rules>());
    return relayout_batch(kept, layouts, dtype, out, stream, max_scratch, native_collectives,
                          fast_reductions);
  }
  RelayoutOptions options =
      to_relayout_options(dtype, stream, max_scratch, native_collectives, fast_reductions);
  static const py::handle plain = py::type::of<DTensor>();
  if (!py::type::handle_of(tensors).is(plain) && out.is_none()) {
    if (py::object result = relayout_special(tensors, layout, options)) return result;
  }
  const Batch batch("relayout", tensors);
  batch.name(options.plan);
  const std::vector<Layout> layouts =
      !out.is_none() && layout.is_none()
          ? std::vector<Layout>()
          : batch.match<Layout>(layout, "the layout", "a Layout", true);
  if (out.is_none() && !options.dtype && std::ranges::any_of(batch.tensors, &View::as_quantized))
    return batch.restructure(
        batch.run([&] { return relayout_as_stored(batch.tensors, layouts, options); }));
  if (out.is_none()) {
    return batch.restructure(batch.run([&] { return relayout(batch.tensors, layouts, options); }));
  }
  const std::vector<View> outs = batch.match<View>(out, "out", "a DTensor or a View");
  if (!layout.is_none() && layouts.size() != batch.tensors.size()) {
    fail("relayout: there are {} tensors and {} layouts; give one for each, or leave them out",
         batch.tensors.size(), layouts.size());
  }
  for (std::size_t t = 0; t < std::min(layouts.size(), outs.size()); ++t) {
    const Quantized* quantized = outs[t].as_quantized();
    if (outs[t].mosaic() && quantized == nullptr)
      fail("relayout: out is a view, which has no layout; leave the layout out");
    const View& source = batch.tensors[t];
    const Layout& actual =
        quantized != nullptr ? quantized->layout() : outs[t].tensors()[0].layout();
    if ((source.mosaic() ? layouts[t] : layouts[t].resolve_matches(source.tensors()[0].layout())) !=
        actual) {
      fail("relayout: the layout is {}, but out has {}; leave the layout out, or make them equal",
           layouts[t].to_short_string(), actual.to_short_string());
    }
  }
  batch.run([&] { default_device().relayout_into(batch.tensors, outs, options); });
  return out;
}

DTensor pack_arrays(py::handle arrays, const Layout& layout, py::handle shape, py::handle dtype,
                    py::handle stream) {
  if (!is_list(arrays)) {
    refuse_type(arrays, "pack: components", "a list with an array for each local device");
  }
  const Streams streams = to_streams(stream);
  std::vector<Tensor> components;
  for (const py::handle array : arrays) components.push_back(to_tensor(array, streams, "pack"));
  return pack(components, layout, to_optional_dims(shape, "pack: shape"), to_optional_dtype(dtype));
}

py::dict stats() {
  py::dict result;
  for (const auto& [key, value] : named_counters(default_device().stats())) {
    result[py::str(key)] = value;
  }
  return result;
}

void bind_transfer(py::module_& module) {
  py::class_<Transfer>(module, "Transfer",
                       R"doc(
Relayouts into existing tensors, planned and bound once.

It keeps its tensors alive. `run` allocates nothing, unless data passes between one process's
CPU and another's GPU, or `max_scratch` is tiny. Destinations may not overlap each other or a
source, so list tied weights once. The options are those of `relayout`.
)doc")
      .def(py::init([](py::handle sources, py::handle destinations, py::handle max_scratch,
                       bool native_collectives, bool fast_reductions) {
             const Batch batch("Transfer", sources);
             const auto outs =
                 batch.match<View>(destinations, "a destination", "a DTensor or a View");
             PlanOptions options =
                 to_plan_options(max_scratch, native_collectives, fast_reductions);
             batch.name(options);
             return batch.run([&] { return Transfer(batch.tensors, outs, options); });
           }),
           "sources"_a, "destinations"_a, py::kw_only(), "max_scratch"_a = py::none(),
           "native_collectives"_a = true, "fast_reductions"_a = false)
      .def(
          "run",
          [](Transfer& self, py::handle stream) {
            const Streams streams = to_streams(stream);
            without_gil([&] { self.run(streams); });
          },
          "stream"_a = py::none(), "Writes the sources' present values to the destinations.")
      .def_property_readonly("scratch_bytes", &Transfer::scratch_bytes,
                             "The staging memory that it holds in this process.");
}

}  // namespace

void bind_operations(py::module_& module) {
  module.def("pack", &pack_arrays, "components"_a, "layout"_a, "shape"_a = py::none(),
             py::kw_only(), "dtype"_a = py::none(), "stream"_a = py::none(),
             R"doc(
Joins one array for each local device into a DTensor, with no copy.

Args:
    components: In the order of `mesh.local_positions()`. They may be strided or read-only, and
        come from any library that has DLPack or the buffer protocol.
    shape: The global shape. It is needed if some devices are in other processes.
    dtype: It is needed if all of them are.
    stream: The stream on which the components' content is ready.
)doc");
  module.def("unpack", &Device::unpack, "tensor"_a, "Views of the local components.");
  module.def("relayout", &relayout_batch, "tensor"_a, "layout"_a = py::none(), py::kw_only(),
             "dtype"_a = py::none(), "out"_a = py::none(), "stream"_a = py::none(),
             "max_scratch"_a = py::none(), "native_collectives"_a = true,
             "fast_reductions"_a = false,
             R"doc(
Copies a tensor into any layout on any mesh, between CPUs and GPUs too.

It always copies, even between equal layouts. A list or a dict moves as one batch, and the
result has the same structure. A bad tensor is refused before anything is written.

Args:
    tensor: A DTensor, a View or a Quantized, or a list or dict of them.
    layout: One for all, one for each, or `Rules`.
    dtype: Casts between real floats during the copy, and rounds as PyTorch does. The narrower
        dtype travels.
    out: Tensors to write into, in their own layouts and dtypes. They must be writable, and
        overlap neither each other nor a source.
    stream: An integer handle, a framework's stream, or a list with one for each GPU. The
        default is CUDA's legacy default stream.
    max_scratch: The most staging memory on a rank, in bytes. The default is 256 MiB.
    native_collectives: Lets NCCL or MPI run a plan that is exactly one of its collectives. With
        False, reductions always go in position order.
    fast_reductions: Also lets it round in 16-bit floats, and leave replicas unequal in their
        last bits.
)doc");
  module.def("synchronize", &synchronize, WithoutGil(),
             "Waits for the library's queued GPU work, and for the other ranks' agreement on it.");
  module.def("stats", &stats, R"doc(
This process's counters: of plans, launches, bytes and the allocator's memory.

`bytes_by_nccl` and the like count what the whole process has sent over each link, without
native collectives. `bytes_by_gpu_window` counts copies in and out of the window, which
`bytes_by_cuda_ipc` counts too. `gpu_mappings` is the number of other processes' allocations
that are mapped here. `store_requests` counts the reads and writes that started the job and
watch it. `peak_bytes_in_use` leaves out the links' own buffers and the kernels' tables.
)doc");
  module.def(
      "reset_peak_memory", [] { default_device().reset_peak_memory(); },
      "Restarts the peak_bytes_in_use of stats().");
  module.def(
      "empty_cache",
      [] {
        default_device().empty_cache();
        free_snapshot_memory();
      },
      WithoutGil(), "Drops cached plans, and gives cached memory back to the system.");
  bind_transfer(module);
}

}  // namespace shardmesh::python
