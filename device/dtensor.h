#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardmesh/device/tensor.h"
#include "shardmesh/layout/layout.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// All of a DTensor but its addresses. Tensors of one form share their compiled plans.
struct DTensorForm {
  struct Component {
    TensorForm form;
    std::int64_t position = 0;
    std::int32_t device_index = 0;
    std::uint8_t misalignment = 0;  ///< Of its address, modulo 16.

    bool operator==(const Component&) const = default;
  };

  DTensorForm(Dims shape, DType dtype, Layout layout, std::vector<Component> components);

  std::uint64_t hash;
  Dims shape;
  DType dtype;
  Layout layout;
  std::vector<Component> components;

  bool operator==(const DTensorForm&) const = default;
};

/// A tensor laid out on a mesh: its global shape, and this process's components in the order of
/// the mesh's local devices. Copies share the memory and keep it alive, with or without the Device
/// that made it. Threads may share it.
class DTensor {
 public:
  struct Storage {
    std::shared_ptr<Buffer> buffer;
    void* data;
  };

  /// Unchecked: `Device::pack` is the way to make one from components.
  DTensor(std::shared_ptr<const DTensorForm> form, std::vector<Storage> storage);
  /// `tensor` whole on a single device; unchecked likewise.
  explicit DTensor(const Tensor& tensor);

  const Dims& shape() const { return form()->shape; }
  DType dtype() const { return form()->dtype; }
  const Layout& layout() const { return form()->layout; }
  std::size_t num_components() const { return storage().size(); }
  /// A view, not a copy.
  Tensor component(std::size_t index) const;
  /// The mesh position whose shard a component holds.
  std::int64_t position(std::size_t index) const { return form()->components.at(index).position; }

  const std::shared_ptr<const DTensorForm>& form() const { return data().form; }
  const std::vector<Storage>& storage() const { return data().storage; }

  /// Drops this copy's hold on the memory, after which any use of it throws InvalidArgument. No
  /// other thread may be using this copy.
  void destroy() { data_.reset(); }
  bool destroyed() const { return data_ == nullptr; }

 private:
  struct Data {
    std::shared_ptr<const DTensorForm> form;
    std::vector<Storage> storage;
  };

  const Data& data() const {
    if (destroyed()) refuse_use();
    return *data_;
  }
  [[noreturn]] static void refuse_use();

  std::shared_ptr<const Data> data_;
};

/// Joins components that are known to fit, at the given positions and logical devices.
DTensor assemble(const Dims& shape, DType dtype, const Layout& layout,
                 const std::vector<Tensor>& components,
                 const std::vector<std::pair<std::int64_t, std::int32_t>>& places);

}  // namespace shardmesh
#pragma GCC visibility pop
