#include "shardmesh/sparse/sparse.h"

#include <algorithm>

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/device/defaults.h"
#include "shardmesh/device/tensor/pack.h"
#include "shardmesh/sparse/route.h"

namespace shardmesh {
namespace {

void check_layout(std::string_view operation, const Layout& layout, const Dims& shape) {
  layout.check_shape(operation, shape);
  if (std::ssize(shape) > limits::kTensorRank) {
    fail("{}: rank {} is above the limit of {}; merge some dimensions", operation, shape.size(),
         limits::kTensorRank);
  }
  if (layout.partial().reduction != Reduction::kSum) {
    fail("{}: layout {} has a pending '{}', but sparse entries only add up; use 'sum' or to_dense",
         operation, layout.summary(), name(layout.partial().reduction));
  }
}

}  // namespace

SparseDTensor pack_sparse(const std::vector<SparseTensor>& components, const Layout& layout,
                          const std::optional<Dims>& shape, std::optional<DType> dtype,
                          Device& device) {
  constexpr std::string_view kOperation = "pack_sparse";
  std::vector<ShardDescription> shards;
  for (const SparseTensor& component : components) {
    if (component.indices.memory() != component.values.memory()) {
      fail("{}: component {} has indices on {} and values on {}; put both on its device",
           kOperation, shards.size(), component.indices.memory().to_string(),
           component.values.memory().to_string());
    }
    if (std::ranges::any_of(component.shape, [](std::int64_t size) { return size < 0; })) {
      fail("{}: component {} has shape {}; sizes are 0 or more", kOperation, shards.size(),
           to_string(component.shape));
    }
    shards.push_back({component.shape, component.values.dtype(), component.values.memory()});
  }
  const Packing packing = check_shards(kOperation, shards, layout, shape, dtype);
  check_layout(kOperation, layout, packing.shape);
  std::vector<SparseTensor> placed;
  for (std::size_t c = 0; c < components.size(); ++c) {
    Entries::read(fmt::format("{}: component {}", kOperation, c), components[c], device);
    placed.push_back(on_device(components[c], packing.places[c].second));
  }
  return {packing.shape, packing.dtype, layout, std::move(placed)};
}

SparseDTensor distribute(const SparseTensor& whole, const Layout& layout, Device& device) {
  constexpr std::string_view kOperation = "distribute_sparse";
  check_layout(kOperation, layout, whole.shape);
  Entries entries = Entries::read(fmt::format("{}: the tensor", kOperation), whole, device);
  entries.sort();
  return deal_entries(kOperation, entries, whole.shape, whole.values.dtype(), layout, device);
}

SparseDTensor relayout(const SparseDTensor& tensor, const Layout& layout, Device& device) {
  constexpr std::string_view kOperation = "sparse relayout";
  const bool fits = layout.rank() == std::ssize(tensor.shape());
  const Layout target = fits ? layout.resolve_matches(tensor.layout()) : layout;
  check_layout(kOperation, target, tensor.shape());
  return deal_entries(kOperation, fetch_entries(kOperation, tensor, target, device), tensor.shape(),
                      tensor.dtype(), target, device);
}

DTensor to_dense(const SparseDTensor& tensor, Device& device) {
  constexpr std::string_view kOperation = "to_dense";
  check_shape(kOperation, tensor.shape(), tensor.dtype());
  std::vector<Tensor> components;
  for (const SparseTensor& component : tensor.components()) {
    Entries entries = Entries::read(fmt::format("{}: component {}", kOperation, components.size()),
                                    component, device);
    entries.sort();
    const Tensor dense = entries.to_dense(kOperation, component.shape, device);
    const Memory memory = component.values.memory();
    components.push_back(memory.is_gpu() ? device.copy(dense, memory) : dense);
  }
  return device.pack(components, tensor.layout(), tensor.shape(), tensor.dtype());
}

Tensor gather(const SparseDTensor& tensor, Device& device) {
  constexpr std::string_view kOperation = "sparse gather";
  const Mesh& mesh = tensor.layout().mesh();
  check_shape(kOperation, tensor.shape(), tensor.dtype());
  if (tensor.components().empty()) {
    fail("{}: this process holds no device of mesh {}; relayout the tensor to a mesh that it is in",
         kOperation, mesh.summary());
  }
  return fetch_entries(kOperation, tensor, replicated_on(mesh, std::ssize(tensor.shape())), device)
      .to_dense(kOperation, tensor.shape(), device);
}

}  // namespace shardmesh
