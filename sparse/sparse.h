#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "shardmesh/device/device.h"

#pragma GCC visibility push(default)
/// Sparse tensors in coordinate form. Memory, time and messages grow with the number of entries,
/// never with the shape. Entries are routed in host memory, so these calls wait for the GPU.
/// What Device says of processes and errors holds for them.
namespace shardmesh {

/// Entry i has `values[i]` at `indices[i]`. Entries may come in any order; repeated ones add up.
struct SparseTensor {
  Tensor indices;  ///< int64, of shape (entries, rank).
  Tensor values;   ///< Of shape (entries,).
  Dims shape;
};

/// A sparse tensor laid out on a mesh: for each local device, the entries of its shard, with
/// indices relative to that shard. Copies share the memory. Threads may share it.
class SparseDTensor {
 public:
  /// Unchecked: `pack_sparse` is the way to make one from components.
  SparseDTensor(Dims shape, DType dtype, Layout layout, std::vector<SparseTensor> components)
      : data_(std::make_shared<const Data>(
            Data{std::move(shape), dtype, std::move(layout), std::move(components)})) {}

  const Dims& shape() const { return data_->shape; }
  DType dtype() const { return data_->dtype; }
  const Layout& layout() const { return data_->layout; }
  const std::vector<SparseTensor>& components() const { return data_->components; }

 private:
  struct Data {
    Dims shape;
    DType dtype;
    Layout layout;
    std::vector<SparseTensor> components;
  };
  std::shared_ptr<const Data> data_;
};

/// Joins one component for each local device, with no copy, and checks every index. `shape` and
/// `dtype` may be left out as in Device::pack. The only pending reduction is a sum.
SparseDTensor pack_sparse(const std::vector<SparseTensor>& components, const Layout& layout,
                          const std::optional<Dims>& shape = {}, std::optional<DType> dtype = {},
                          Device& device = default_device());
inline const std::vector<SparseTensor>& unpack(const SparseDTensor& tensor) {
  return tensor.components();
}

/// Copies each local device's entries out of `whole`, which every process has. Sends nothing.
SparseDTensor distribute(const SparseTensor& whole, const Layout& layout,
                         Device& device = default_device());

/// The tensor in another layout, on any mesh, with each component's entries in row-major order. A
/// process receives each entry that it needs and lacks, once.
SparseDTensor relayout(const SparseDTensor& tensor, const Layout& layout,
                       Device& device = default_device());

/// The same values in the same layout, with zeros filled in. Sends nothing.
DTensor to_dense(const SparseDTensor& tensor, Device& device = default_device());

/// The dense whole, in the host memory of every process of the mesh. Only entries are sent.
Tensor gather(const SparseDTensor& tensor, Device& device = default_device());

}  // namespace shardmesh
#pragma GCC visibility pop
