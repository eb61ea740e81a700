// The plans of views, which `device.h` declares.

#include "shardmesh/core/fail.h"
#include "shardmesh/device/cluster.h"
#include "shardmesh/device/device.h"
#include "shardmesh/device/exec/moves.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/mesh/device_name.h"

namespace shardmesh {
namespace {

constexpr std::string_view kPlan = "plan";

BoundEnd::Tensor describe(const Dims& shape, DType dtype, const Layout& layout) {
  layout.check_shape(kPlan, shape);
  const bool gpu = DeviceName{.type = layout.mesh().device_type()}.has_type("GPU");
  return {shape, {dtype, layout, Placement::bind(layout.mesh(), current_topology(gpu))}};
}

BoundEnd describe(const View& view) {
  if (!view.quantized().empty())
    fail("{}: it takes no quantised tensor; plan its codes and its scales", kPlan);
  BoundEnd end{.mosaic = view.mosaic().get()};
  for (const DTensor& t : view.tensors())
    end.tensors.push_back(describe(t.shape(), t.dtype(), t.layout()));
  return end;
}

Plan plan_between(BoundEnd from, BoundEnd to, const PlanOptions& options,
                  const std::vector<std::int32_t>& hosts) {
  std::vector<Placement*> placements;
  for (BoundEnd* end : {&from, &to}) {
    for (BoundEnd::Tensor& tensor : end->tensors) placements.push_back(&tensor.side.placement);
  }
  if (!hosts.empty()) spread_over_hosts(placements, hosts);
  std::vector<Move> moves;
  for (Leg& leg : legs_between(kPlan, std::move(from), std::move(to)))
    moves.push_back(std::move(leg.move));
  return Plan(moves, options);
}

}  // namespace

Plan plan(const View& view, const Layout& layout, const PlanOptions& options,
          const std::vector<std::int32_t>& hosts) {
  const End source(view);
  const Layout target = requests_for_layouts(kPlan, {&source, 1}, {&layout, 1}, {})[0].layout;
  return plan_between(describe(view), {{describe(view.shape(), view.dtype(), target)}}, options,
                      hosts);
}

Plan plan(const View& view, const View& out, const PlanOptions& options,
          const std::vector<std::int32_t>& hosts) {
  check_same_shape(kPlan, view, out);
  return plan_between(describe(view), describe(out), options, hosts);
}

Plan plan(const Layout& layout, const View& out, const PlanOptions& options,
          const std::vector<std::int32_t>& hosts) {
  return plan_between({{describe(out.shape(), out.dtype(), layout)}}, describe(out), options,
                      hosts);
}

}  // namespace shardmesh
