#include "shardmesh/compat/dtensor_device.h"

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {

std::shared_ptr<DTensorDevice> DTensorDevice::allocate(std::string name, bool is_async,
                                                       std::int64_t in_flight_limit) {
  if (in_flight_limit < 0) {
    fail("Allocate: the in-flight limit is {}; give 1 or more, or 0 for none", in_flight_limit);
  }
  std::shared_ptr<DTensorDevice> device(new DTensorDevice);
  device->name_ = std::move(name);
  if (is_async)
    device->worker_ = std::make_unique<Worker>(Worker::Order::kProgram, in_flight_limit);
  return device;
}

void DTensorDevice::add_mesh(const Mesh& mesh, bool is_host_mesh) {
  const Mesh twin = is_host_mesh ? mesh.host_mesh() : mesh;
  const std::lock_guard lock(mutex_);
  meshes_.insert({mesh, twin});
  if (!first_mesh_) first_mesh_ = mesh;
}

void DTensorDevice::set_default_mesh(std::optional<Mesh> mesh) {
  const std::lock_guard lock(mutex_);
  default_mesh_ = std::move(mesh);
}

void DTensorDevice::set_default_layout(std::optional<Layout> layout) {
  const std::lock_guard lock(mutex_);
  default_layout_ = std::move(layout);
}

Layout DTensorDevice::default_layout(std::string_view operation, std::int64_t rank) const {
  const std::lock_guard lock(mutex_);
  std::optional<Whereabouts> own;
  if (first_mesh_) own = *first_mesh_;
  if (default_mesh_) own = *default_mesh_;
  if (default_layout_) own = *default_layout_;
  return shardmesh::default_layout(operation, rank, own);
}

Dims DTensorDevice::check_pack(const std::vector<std::pair<Dims, DType>>& components,
                               const Layout& layout) const {
  const Mesh& mesh = layout.mesh();
  if (const std::lock_guard lock(mutex_); !meshes_.contains(mesh)) {
    fail<Internal>("Pack: mesh {} is not on this device; call AddMesh first", mesh.summary());
  }
  const std::size_t count = Session::current()->bind("Pack", mesh)->positions.size();
  if (components.size() != count || count == 0) {
    fail("Pack: there are {} components, and mesh {} has {} local devices; give one for each",
         components.size(), mesh.summary(), count);
  }
  const auto& [shape, dtype] = components[0];
  for (std::size_t c = 0; c < count; ++c) {
    const auto& [other_shape, other_dtype] = components[c];
    if (!layout.is_single_device() && std::ssize(other_shape) != layout.rank()) {
      fail("Pack: component {} has shape {}, but layout {} has rank {}; give each dimension", c,
           to_string(other_shape), layout.summary(), layout.rank());
    }
    if (other_dtype != dtype) {
      fail<Internal>("Pack: component {} is {}, but component 0 is {}; convert them to one dtype",
                     c, shardmesh::name(other_dtype), shardmesh::name(dtype));
    }
    if (other_shape != shape) {
      fail<Unimplemented>(
          "Pack: component {} has shape {}, but component 0 has {}; shardmesh.pack takes uneven "
          "shards",
          c, to_string(other_shape), to_string(shape));
    }
  }
  return layout.global_shape_from_local_shape(shape);
}

void DTensorDevice::move_to_device(Tensor& tensor, const Mesh& mesh, std::size_t component) const {
  const auto session = Session::current();
  const auto bound = session->bind("Pack", mesh);
  const Memory memory = session->memory_of(bound->placement[bound->positions.at(component)].rank);
  if (memory.is_gpu() && !tensor.memory().is_gpu()) tensor = engine_->copy(tensor, memory);
}

Resident<DTensor> DTensorDevice::pack(std::vector<Tensor> components, const Layout& layout) {
  std::vector<std::pair<Dims, DType>> kinds;
  kinds.reserve(components.size());
  for (const Tensor& component : components)
    kinds.emplace_back(component.shape(), component.dtype());
  const Dims shape = check_pack(kinds, layout);
  for (std::size_t c = 0; c < components.size(); ++c)
    move_to_device(components[c], layout.mesh(), c);
  return {engine_->pack(components, layout, shape), shared_from_this()};
}

Resident<SparseDTensor> DTensorDevice::pack_sparse(std::vector<SparseTensor> components,
                                                   const Layout& layout) {
  std::vector<std::pair<Dims, DType>> kinds;
  kinds.reserve(components.size());
  for (const SparseTensor& c : components) kinds.emplace_back(c.shape, c.values.dtype());
  const Dims shape = check_pack(kinds, layout);
  for (std::size_t c = 0; c < components.size(); ++c) {
    move_to_device(components[c].indices, layout.mesh(), c);
    move_to_device(components[c].values, layout.mesh(), c);
  }
  return {shardmesh::pack_sparse(components, layout, shape, {}, *engine_), shared_from_this()};
}

std::variant<Resident<DTensor>, PendingDTensor> DTensorDevice::relayout(
    const Operand& tensor, const Layout& layout, const RelayoutOptions& options) {
  const auto* pending = std::get_if<PendingDTensor>(&tensor);
  const auto* ready = std::get_if<DTensor>(&tensor);
  if (!worker_) {
    const DTensor source = ready != nullptr ? *ready : pending->result();
    return Resident<DTensor>{engine_->relayout(source, layout, options), shared_from_this()};
  }
  const Dims& shape = ready != nullptr ? ready->shape() : pending->shape;
  const DType dtype = options.dtype.value_or(ready != nullptr ? ready->dtype() : pending->dtype);
  const Layout target =
      layout.rank() == std::ssize(shape)
          ? layout.resolve_matches(ready != nullptr ? ready->layout() : pending->layout)
          : layout;
  const auto source = ready != nullptr ? std::variant<DTensor, Worker::Future>(*ready)
                                       : std::variant<DTensor, Worker::Future>(pending->future);
  const Worker::Future future = worker_->submit([engine = engine_, source, target, options] {
    const auto* earlier = std::get_if<Worker::Future>(&source);
    const DTensor result = engine->relayout(
        earlier != nullptr ? earlier->peek()[0] : std::get<DTensor>(source), target, options);
    Session::current()->synchronize();  // It is in flight until the GPUs and the peers are done.
    return Worker::Tensors{result};
  });
  return PendingDTensor{shape, dtype, target, shared_from_this(), future};
}

void DTensorDevice::synchronize() {
  if (worker_) worker_->synchronize();
  Session::current()->synchronize();
}

Counters DTensorDevice::stats() const {
  const DeviceStats engine = engine_->stats();
  const std::lock_guard lock(mutex_);
  Counters counters = {{"function_manager.hit", engine.plan_hits},
                       {"function_manager.miss", engine.plan_misses},
                       {"function_manager.size", engine.plans_cached},
                       {"kernel_cache.size", engine.plans_cached},
                       {"device_cache.size", std::ssize(meshes_)},
                       {"in_flight", worker_ ? worker_->in_flight() : 0},
                       {"peak_in_flight", worker_ ? worker_->peak_in_flight() : 0}};
  for (auto& counter : named_counters(engine)) counters.push_back(std::move(counter));
  return counters;
}

}  // namespace shardmesh
