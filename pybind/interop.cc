// What shardmesh.torch and shardmesh.jax need from C++.

#include <mutex>
#include <unordered_map>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/per_process.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/device.h"
#include "shardmesh/device/worker.h"
#include "shardmesh/notation/jax.h"
#include "shardmesh/notation/torch.h"
#include "shardmesh/pybind/bindings.h"
#include "shardmesh/runtime/cpu/cpu_backend.h"

namespace shardmesh::python {
namespace {

using Kind = TorchPlacement::Kind;
/// A dimension and a split factor, a reduction, or neither.
using PlainPlacement =
    std::tuple<std::optional<std::int64_t>, std::int64_t, std::optional<std::string>>;
using Names = std::vector<std::string>;

StridedOrder to_order(const std::optional<std::string>& order) {
  if (order && *order != "fully_shard" && *order != "distribute_tensor") {
    fail("order: {} is unknown; use 'fully_shard', 'distribute_tensor' or None", quote(*order));
  }
  return order ? parse_strided_order(*order) : StridedOrder::kUnstated;
}

void warn(const std::string& text) {
  if (PyErr_WarnEx(PyExc_UserWarning, text.c_str(), 2) != 0) throw py::error_already_set();
}

Layout layout_from_torch(const Mesh& mesh, const std::vector<PlainPlacement>& given,
                         py::handle shape, const std::optional<std::string>& order) {
  std::vector<TorchPlacement> placements;
  for (const auto& [dim, factor, reduction] : given) {
    const Kind unsharded = reduction ? Kind::kPartial : Kind::kReplicate;
    placements.push_back({dim ? Kind::kShard : unsharded, dim.value_or(0), factor,
                          parse_torch_reduction(reduction.value_or("sum"))});
  }
  NotationContext context{
      .mesh = mesh, .shape = to_optional_dims(shape, "shape"), .order = to_order(order)};
  if (context.shape) context.on_note = warn;  // Nothing is then assumed but the meaning.
  return from_torch(placements, context);
}

std::vector<PlainPlacement> layout_to_torch(const Layout& layout, py::handle shape,
                                            const std::optional<std::string>& order) {
  std::vector<PlainPlacement> plain;
  for (const TorchPlacement& p :
       to_torch(layout, {.shape = to_optional_dims(shape, "shape"), .order = to_order(order)})) {
    plain.emplace_back(
        p.kind == Kind::kShard ? std::optional(p.dim) : std::nullopt, p.split_factor,
        p.kind == Kind::kPartial ? std::optional(torch_name(p.reduction)) : std::nullopt);
  }
  return plain;
}

/// Each dimension's axes, or nothing for UNCONSTRAINED.
using PlainDims = std::vector<std::optional<Names>>;

Layout layout_from_jax(const Mesh& mesh, const PlainDims& dims, Names unreduced, py::handle shape) {
  PartitionSpec spec{.unreduced = std::move(unreduced)};
  for (const std::optional<Names>& axes : dims) {
    spec.dims.push_back(axes ? Split{.axes = *axes} : Split{.wildcard = Wildcard::kAny});
  }
  return from_jax(spec, {.mesh = mesh, .shape = to_optional_dims(shape, "shape")});
}

std::pair<PlainDims, Names> layout_to_jax(const Layout& layout, py::handle shape) {
  const PartitionSpec spec = to_jax(layout, {.shape = to_optional_dims(shape, "shape")});
  PlainDims dims;
  for (const Split& dim : spec.dims) {
    dims.push_back(dim.wildcard == Wildcard::kNone ? std::optional(dim.axes) : std::nullopt);
  }
  return {dims, spec.unreduced};
}

/// Takes memory from a framework. `allocate(bytes, gpu)` returns an address and the object that
/// owns it, for use on the stream that the operation was given.
class BorrowedAllocator final : public Allocator {
 public:
  explicit BorrowedAllocator(py::object allocate) : allocate_(keep(std::move(allocate))) {}

  void* allocate(Memory memory, std::int64_t bytes, AllocationStream /*stream*/) override {
    const HeldGil gil;
    const py::tuple block =
        (*allocate_)(bytes, memory.is_gpu() ? std::optional(memory.ordinal) : std::nullopt);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* address = reinterpret_cast<void*>(block[0].cast<std::uintptr_t>());
    const std::lock_guard lock(mutex_);
    owners_.emplace(address, keep(block[1]));
    return address;
  }

  void deallocate(void* block, Memory /*memory*/, std::int64_t /*bytes*/,
                  AllocationStream /*stream*/) noexcept override {
    std::unique_lock lock(mutex_);
    const auto owner = owners_.extract(block);
    lock.unlock();  // Dropping the owner takes the GIL.
  }

 private:
  std::shared_ptr<py::object> allocate_;
  std::mutex mutex_;
  std::unordered_map<void*, std::shared_ptr<py::object>> owners_;
};

/// Holds no reference: for memory whose allocator orders its reuse after the work on `stream`.
Tensor view_on_gpu(std::uintptr_t address, py::handle dtype, Dims shape, Dims strides, int gpu,
                   py::handle stream) {
  return {reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
          to_dtype(dtype), TensorForm{std::move(shape), std::move(strides), Memory::gpu(gpu)},
          nullptr, to_streams(stream).at(0)};
}

/// Runs relayouts in the background, in the order of the program's other calls.
struct Queued : Worker {
  Queued() : Worker(Order::kProgram) {}
};

void bind_framework_device(py::module_& module) {
  py::class_<Device>(module, "FrameworkDevice", "Relayouts whose staging memory is a framework's.")
      .def(py::init([](py::object allocate) {
             return std::make_unique<Device>(DeviceOptions{
                 .allocator = std::make_shared<BorrowedAllocator>(std::move(allocate))});
           }),
           "allocate"_a)
      .def(
          "relayout_into",
          [](Device& self, const std::vector<DTensor>& sources, const std::vector<DTensor>& outs,
             std::vector<std::string> names, py::handle stream, py::handle max_scratch) {
            RelayoutOptions options = to_relayout_options(py::none(), stream, max_scratch);
            name_tensors(options.plan, std::move(names));
            without_gil([&] { self.relayout_into(sources, outs, options); });
          },
          "sources"_a, "outs"_a, "names"_a, "stream"_a, "max_scratch"_a)
      .def(
          "relayout_later",
          [](const py::object& self, const DTensor& source, const DTensor& out,
             py::handle max_scratch) {
            const RelayoutOptions options =
                to_relayout_options(py::none(), py::none(), max_scratch);
            auto task = [&device = self.cast<Device&>(), owner = keep(self), source, out, options] {
              device.relayout_into(source, out, options);
              return Worker::Tensors();
            };
            const Worker::Future future =
                without_gil([&] { return per_process<Queued>().submit(std::move(task)); });
            return py::cpp_function([future] { future.get(); }, WithoutGil());
          },
          "source"_a, "out"_a, "max_scratch"_a);
}

}  // namespace

void bind_interop(py::module_& module) {
  module.def("from_torch", &layout_from_torch, "mesh"_a, "placements"_a, "shape"_a, "order"_a);
  module.def("to_torch", &layout_to_torch, "layout"_a, "shape"_a, "order"_a);
  module.def("from_jax", &layout_from_jax, "mesh"_a, "dims"_a, "unreduced"_a, "shape"_a);
  module.def("to_jax", &layout_to_jax, "layout"_a, "shape"_a);
  module.def("prefer_huge_pages", [](std::uintptr_t address, std::int64_t bytes) {
    prefer_huge_pages(reinterpret_cast<void*>(address), bytes);  // NOLINT(*-int-to-ptr)
  });
  module.def("view_on_gpu", &view_on_gpu);
  bind_framework_device(module);
}

}  // namespace shardmesh::python
