// Calling a Package.

#include "shardmesh/kernels/package.h"

#include <algorithm>

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/tensor/overlap.h"
#include "shardmesh/kernels/call/device_calls.h"
#include "shardmesh/kernels/map/components.h"
#include "shardmesh/kernels/package/shard_work.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh::kernels {
namespace {

bool is_on_gpus(const Mesh& mesh) { return DeviceName{.type = mesh.device_type()}.has_type("GPU"); }

Choice choose(const std::string& op, const Invocation& invocation, const CallOptions& options,
              bool needs_gpus) {
  std::vector<Mesh> meshes;
  for (const Given& tensor : invocation.tensors) {
    if (tensor.layout) meshes.push_back(tensor.layout->mesh());
  }
  if (options.mesh) meshes = {*options.mesh};
  if (meshes.empty()) meshes = {Mesh::local({{"device", 1}}, needs_gpus ? "GPU" : "CPU")};
  const Mesh first = meshes[0];
  if (needs_gpus) std::erase_if(meshes, [](const Mesh& mesh) { return !is_on_gpus(mesh); });
  if (meshes.empty()) {
    fail("{}: it runs on GPUs, and mesh {} has none; pass a mesh of GPUs", op, first.summary());
  }
  const std::span<const Given> tensors(invocation.tensors);
  Choice choice = choose_layouts(op, invocation.signature, tensors.first(invocation.inputs.size()),
                                 tensors.subspan(invocation.inputs.size()), meshes);
  for (std::size_t o = 0; o < choice.outputs.size(); ++o) {
    const Partial& partial = choice.outputs[o].partial();
    if (partial.axes.empty()) continue;
    check_reducible(op, tensors[invocation.inputs.size() + o].dtype, partial.reduction);
  }
  return choice;
}

/// Whether a kernel can take the components as they are.
bool is_plain(const DTensor& tensor) {
  const auto& components = tensor.form()->components;
  return std::all_of(components.begin(), components.end(), [](const auto& each) {
    return each.misalignment == 0 && is_dense(each.form);
  });
}

bool overlaps(const DTensor& destination, std::span<const DTensor> inputs) {
  try {
    check_destinations("kernel", ends_of(inputs), std::vector<End>{destination});
    return false;
  } catch (const InvalidArgument&) {
    return true;
  }
}

void copy_components(const DTensor& from, const DTensor& to, const Streams& streams) {
  for (std::size_t c = 0; c < from.num_components(); ++c) {
    copy_component(from.component(c), to.component(c), streams);
  }
}

/// The inputs and then the outputs as the kernel takes them: placed, dense, aligned and apart.
std::vector<DTensor> stage(Device& device, const Invocation& invocation, const Choice& choice,
                           const Streams& streams) {
  std::vector<DTensor> tensors = place_inputs(device, invocation.inputs, choice, streams);
  for (DTensor& input : tensors) {
    if (is_plain(input)) continue;
    const DTensor dense = device.empty(input.shape(), input.dtype(), input.layout(), streams);
    copy_components(input, dense, streams);
    input = dense;
  }
  for (std::size_t o = 0; o < choice.outputs.size(); ++o) {
    const std::optional<DTensor>& given = invocation.destinations[o];
    const std::size_t t = tensors.size();
    const bool direct = given && place_alike(given->layout(), choice.outputs[o]) &&
                        is_plain(*given) && !overlaps(*given, tensors);
    tensors.push_back(direct ? *given
                             : device.empty(invocation.scope.shapes[t], invocation.tensors[t].dtype,
                                            choice.outputs[o], streams));
  }
  return tensors;
}

void run(Device& device, std::vector<ShardWork> works, std::vector<DTensor> tensors,
         std::size_t num_inputs, const Queues& queues, const Streams& streams) {
  std::int64_t workspace_bytes = -1;
  for (const ShardWork& work : works) {
    if (std::count(work.buffers.begin(), work.buffers.end(), tensors.size()) == 0) continue;
    workspace_bytes = std::max(workspace_bytes, work.workspace_bytes);
  }
  if (workspace_bytes >= 0) {
    const Mesh mesh = tensors.back().layout().mesh();
    const Layout everywhere =
        mesh.is_single_device() ? Layout::on_single_device(mesh) : Layout::replicated(mesh, 1);
    tensors.push_back(device.empty({workspace_bytes}, DType::kUInt8, everywhere, streams));
  }
  std::vector<DeviceCall> calls;
  for (std::size_t c = 0; c < works.size(); ++c) {
    if (!works[c].call) continue;
    calls.push_back(
        {*std::move(works[c].call), c, tensors.back().form()->components[c].form.memory});
    for (const std::size_t t : works[c].buffers) {
      const Dims& shape = tensors[t].form()->components[c].form.shape;
      calls.back().buffers.emplace_back(t, num_elements(shape) * size_of(tensors[t].dtype()));
    }
  }
  launch_all(calls, tensors, num_inputs, queues);
  for (std::size_t c = 0; c < works.size(); ++c) {
    for (const auto& [t, reduction] : works[c].identities) {
      fill_identity(device, tensors[t].component(c), reduction, streams);
    }
  }
}

}  // namespace

const std::string& Package::op_id() const { return content_->manifest.op; }

std::int64_t Package::version() const { return content_->version; }

std::vector<std::pair<std::string, DTensor>> Package::operator()(const Inputs& inputs,
                                                                 const CallOptions& options,
                                                                 Device& device) const {
  const Manifest& manifest = content_->manifest;
  const ProfilerRange range("kernel", manifest.op);
  const Invocation invocation(manifest, inputs, options);
  std::vector<DTensor> destinations;
  for (const std::optional<DTensor>& given : invocation.destinations) {
    if (given) destinations.push_back(*given);
  }
  check_destinations(manifest.op, {}, ends_of(destinations));
  const Choice choice = choose(manifest.op, invocation, options, /*needs_gpus=*/true);

  const std::shared_ptr<const Session> session = Session::current();
  const std::shared_ptr<const BoundMesh> bound = session->bind(manifest.op, choice.mesh);
  const std::shared_ptr<Runtime> runtime = Runtime::shared();
  std::vector<ShardWork> works;
  std::vector<Memory> memories;
  for (const std::int64_t position : bound->positions) {
    const Memory memory = session->memory_of(bound->placement[position].rank);
    if (std::count(memories.begin(), memories.end(), memory) == 0) memories.push_back(memory);
    works.push_back(ShardWork::plan(*content_, invocation, choice, position,
                                    cuda_driver(memory.ordinal).facts(), *runtime));
  }
  const Streams& streams = options.streams;
  const Queues queues(manifest.op, streams, memories);
  const std::vector<DTensor> tensors = stage(device, invocation, choice, streams);
  run(device, std::move(works), tensors, manifest.num_inputs(), queues, streams);

  std::vector<std::pair<std::string, DTensor>> results;
  for (std::size_t t = manifest.num_inputs(); t < tensors.size(); ++t) {
    const std::optional<DTensor>& given = invocation.destinations[t - manifest.num_inputs()];
    if (given && !place_alike(given->layout(), tensors[t].layout())) {
      device.relayout_into(tensors[t], *given, {.streams = streams});
    } else if (given && &given->storage() != &tensors[t].storage()) {
      copy_components(tensors[t], *given, streams);
    }
    results.emplace_back(manifest.tensors[t].name, given.value_or(tensors[t]));
  }
  return results;
}

std::vector<std::optional<AnyCall>> Package::compile(const Inputs& inputs,
                                                     const CallOptions& options,
                                                     std::uint32_t compute_capability,
                                                     std::int64_t multiprocessors) const {
  const Invocation invocation(content_->manifest, inputs, options);
  const Choice choice = choose(op_id(), invocation, options, /*needs_gpus=*/false);
  const GpuFacts gpu{.compute_capability = compute_capability, .multiprocessors = multiprocessors};
  Runtime runtime;
  std::vector<std::optional<AnyCall>> calls;
  for (const std::int64_t position : choice.mesh.local_positions()) {
    calls.push_back(ShardWork::plan(*content_, invocation, choice, position, gpu, runtime).call);
  }
  return calls;
}

}  // namespace shardmesh::kernels
