// Plan, and plan().

#include "shardmesh/plan/plan.h"

#include <map>
#include <numeric>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/device/cluster.h"
#include "shardmesh/device/device.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/picture/picture.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {
namespace {

/// Counts the traffic once, when it is first asked for.
struct PlanReport {
  Plan plan;
  std::optional<Traffic> counted;

  const Traffic& traffic() {
    if (!counted) counted = without_gil([&] { return plan.total_traffic(); });
    return *counted;
  }
  /// A picture has one layout on each side.
  bool has_picture() const {
    for (std::size_t t = 1; t < plan.num_tensors(); ++t) {
      const Move& move = plan.move(t);
      const auto alike = [](const Side& a, const Side& b) { return a.layout == b.layout; };
      if (!alike(move.to, plan.move(0).to) ||
          (!move.fills() && !alike(move.from, plan.move(0).from)))
        return false;
    }
    return true;
  }
  std::string picture() {
    if (!has_picture())
      fail("Plan: its views join tensors of several layouts, and a picture shows two");
    return to_svg(plan.move(0), traffic());
  }
};

std::vector<std::int32_t> to_hosts(py::handle hosts) {
  std::vector<std::int32_t> numbers;
  if (hosts.is_none()) return numbers;
  if (PyIndex_Check(hosts.ptr()) != 0) {
    const std::int64_t count = to_integer(hosts, "plan: hosts");
    if (count > 0 && count <= limits::kDevices) numbers.resize(count);
    std::iota(numbers.begin(), numbers.end(), 0);
  } else {
    std::map<std::string, std::int32_t> known;
    for (const std::string& name : to_names(hosts, "plan: hosts")) {
      numbers.push_back(known.try_emplace(name, known.size()).first->second);
    }
  }
  if (numbers.empty()) fail("plan: hosts must be a count from 1 to {}, or names", limits::kDevices);
  return numbers;
}

/// Each end is a Layout, a DTensor or a View.
PlanReport plan_ends(py::handle source, py::handle destination, const PlanOptions& options,
                     const std::vector<std::int32_t>& hosts) {
  const auto between = [&](const auto& from, const auto& to) {
    return without_gil([&] { return PlanReport{plan(from, to, options, hosts), {}}; });
  };
  if (py::isinstance<Layout>(source) && py::isinstance<Layout>(destination)) {
    fail("plan: two layouts do not say what moves; give a shape and a dtype before them");
  }
  if (py::isinstance<Layout>(destination))
    return between(to_view(source, "plan: src"), destination.cast<Layout>());
  const View out = to_view(destination, "plan: dst");
  return py::isinstance<Layout>(source) ? between(source.cast<Layout>(), out)
                                        : between(to_view(source, "plan: src"), out);
}

PlanReport make_plan(py::handle shape, py::handle dtype, py::handle src, py::handle dst,
                     py::handle max_scratch, py::handle hosts, bool native_collectives,
                     bool fast_reductions) {
  const Dims dims = to_dims(shape, "plan: shape");
  const DType type = to_dtype(dtype);
  const PlanOptions options = to_plan_options(max_scratch, native_collectives, fast_reductions);
  const std::vector<std::int32_t> host_numbers = to_hosts(hosts);
  if (!py::isinstance<Layout>(src) || !py::isinstance<Layout>(dst)) {
    const py::handle end = py::isinstance<Layout>(src) ? dst : src;
    if (!py::isinstance<DTensor>(end) && !py::isinstance<View>(end)) {
      refuse_type(end, "plan: each of src and dst", "a Layout, a DTensor or a View");
    }
    if (const View view = to_view(end, "plan"); view.shape() != dims || view.dtype() != type) {
      fail("plan: the view is {} {}, not {} {}; leave shape and dtype out", name(view.dtype()),
           to_string(view.shape()), name(type), to_string(dims));
    }
    return plan_ends(src, dst, options, host_numbers);
  }
  const auto source = src.cast<Layout>();
  const auto destination = dst.cast<Layout>();
  const auto on_gpus = [](const Layout& l) {
    return DeviceName{.type = l.mesh().device_type()}.has_type("GPU");
  };
  return without_gil([&] {
    const Topology topology = current_topology(on_gpus(source) || on_gpus(destination));
    return PlanReport{plan(dims, type, source, destination, options, host_numbers, topology), {}};
  });
}

}  // namespace

void bind_plan(py::module_& module) {
  py::class_<PlanReport>(module, "Plan",
                         "What a relayout would do. Its figures cover every device.")
      .def_property_readonly(
          "bytes_received", [](PlanReport& p) { return p.traffic().bytes_received; },
          "From other devices, by destination position.")
      .def_property_readonly(
          "bytes_sent", [](PlanReport& p) { return p.traffic().bytes_sent; },
          "To other devices, by source position.")
      .def_property_readonly(
          "bytes_inside_hosts", [](PlanReport& p) { return p.traffic().bytes_inside_hosts; },
          "In all, between devices of one host.")
      .def_property_readonly(
          "bytes_between_hosts", [](PlanReport& p) { return p.traffic().bytes_between_hosts; },
          "In all, between devices of different hosts.")
      .def_property_readonly(
          "bytes_by_hosts", [](PlanReport& p) { return p.traffic().by_hosts; },
          "By (sending host, receiving host).")
      .def_property_readonly(
          "scratch_bytes",
          [](const PlanReport& p) { return without_gil([&] { return p.plan.scratch_bytes(); }); },
          "The most staging memory that any rank uses.")
      .def_property_readonly(
          "rounds", [](const PlanReport& p) { return p.plan.rounds().size(); },
          "How many rounds keep the staging memory under its cap.")
      .def_property_readonly(
          "native_collective",
          [](const PlanReport& p) {
            return p.plan.native() ? std::optional(name(p.plan.native()->kind)) : std::nullopt;
          },
          "The collective of NCCL's or MPI's own that would run, or None.")
      .def("to_svg", &PlanReport::picture, "A picture of both layouts and of the traffic.")
      .def(
          "_repr_svg_",
          [](PlanReport& p) { return p.has_picture() ? std::optional(p.picture()) : std::nullopt; })
      .def(
          "__str__", [](const PlanReport& p) { return p.plan.to_string(); }, WithoutGil())
      .def("__repr__",
           [](const PlanReport& p) { return fmt::format("<Plan {}>", p.plan.summary()); });

  module.def("plan", &make_plan, "shape"_a, "dtype"_a, "src"_a, "dst"_a, py::kw_only(),
             "max_scratch"_a = py::none(), "hosts"_a = py::none(), "native_collectives"_a = true,
             "fast_reductions"_a = false,
             "Plans a relayout; needs no device. With hosts (a count, or a name for each device), "
             "every device is taken to be a process.");
  module.def(
      "plan",
      [](py::handle src, py::handle dst, py::handle max_scratch, py::handle hosts,
         bool native_collectives, bool fast_reductions) {
        return plan_ends(src, dst,
                         to_plan_options(max_scratch, native_collectives, fast_reductions),
                         to_hosts(hosts));
      },
      "src"_a, "dst"_a, py::kw_only(), "max_scratch"_a = py::none(), "hosts"_a = py::none(),
      "native_collectives"_a = true, "fast_reductions"_a = false,
      "The same where src or dst is a DTensor or a View, which gives the shape and dtype.");
}

}  // namespace shardmesh::python
