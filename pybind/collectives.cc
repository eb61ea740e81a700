// The collectives over named axes.

#include "shardmesh/core/fail.h"
#include "shardmesh/device/collective_ops.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {
namespace {

std::optional<Reduction> to_reduction(const std::optional<std::string>& op) {
  return op ? std::optional(parse_reduction(*op)) : std::nullopt;
}

/// Binds `call(tensor, axes, own..., options)`, whose own arguments `names` describe.
template <class... Own, class Call, class... Names>
void bind_collective(py::module_& module, const char* name, const char* doc, Call call,
                     const Names&... names) {
  module.def(
      name,
      [call](const DTensor& tensor, py::handle axes, Own... own, py::handle dtype,
             py::handle stream, py::handle max_scratch, bool native_collectives,
             bool fast_reductions) {
        const Axes over = to_names(axes, "axes");
        const auto options =
            to_relayout_options(dtype, stream, max_scratch, native_collectives, fast_reductions);
        return without_gil([&] { return call(tensor, over, own..., options); });
      },
      "tensor"_a, "axes"_a, names..., py::kw_only(), "dtype"_a = py::none(),
      "stream"_a = py::none(), "max_scratch"_a = py::none(), "native_collectives"_a = true,
      "fast_reductions"_a = false, doc);
}

}  // namespace

void bind_collectives(py::module_& module) {
  using Op = const std::optional<std::string>&;
  bind_collective<Op>(
      module, "all_reduce", R"doc(
Reduces the components along axes, onto all of them.

The default `op` is the pending reduction, or else the sum. The other options are `relayout`'s.
)doc",
      [](auto& t, auto& axes, Op op, auto& o) { return all_reduce(t, axes, to_reduction(op), o); },
      "op"_a = py::none());
  bind_collective<std::int64_t, Op>(
      module, "reduce_scatter", "Reduces along axes, and splits dim over them.",
      [](auto& t, auto& axes, auto dim, Op op, auto& o) {
        return reduce_scatter(t, axes, dim, to_reduction(op), o);
      },
      "dim"_a = 0, "op"_a = py::none());
  bind_collective<>(module, "all_gather", "Stops splitting over axes.",
                    [](auto& t, auto& axes, auto& o) { return all_gather(t, axes, o); });
  bind_collective<std::int64_t>(
      module, "all_to_all", "Moves axes to dimension dim.",
      [](auto& t, auto& axes, auto dim, auto& o) { return all_to_all(t, axes, dim, o); }, "dim"_a);
  bind_collective<std::int64_t>(
      module, "broadcast", "Gives every device along axes the component of member root.",
      [](auto& t, auto& axes, auto root, auto& o) { return broadcast(t, axes, root, o); },
      "root"_a = 0);
  bind_collective<const Dims&>(
      module, "permute", "Member i along axes sends its component to member targets[i].",
      [](auto& t, auto& axes, auto& targets, auto& o) { return permute(t, axes, targets, o); },
      "targets"_a);
  module.def(
      "barrier",
      [](const std::optional<Mesh>& mesh, py::handle axes) {
        const Axes over = axes.is_none() ? Axes() : to_names(axes, "barrier: axes");
        if (!mesh && !axes.is_none()) fail("barrier: axes are given with no mesh; give the mesh");
        without_gil([&] { mesh ? barrier(*mesh, over) : barrier(); });
      },
      "mesh"_a = py::none(), "axes"_a = py::none(),
      "Waits for the mesh's processes, and for their queued work. With no mesh, it waits for every "
      "process, of joined jobs too.");
}

}  // namespace shardmesh::python
