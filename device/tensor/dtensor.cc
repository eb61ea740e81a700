#include "shardmesh/device/dtensor.h"

#include "shardmesh/core/error.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {
namespace {

const Layout& single_device_layout(Memory memory) {
  static const auto* const layouts =
      new std::vector<Layout>{Layout::on_single_device(Mesh::on_single_device("CPU:0")),
                              Layout::on_single_device(Mesh::on_single_device("GPU:0"))};
  return (*layouts)[memory.is_gpu() ? 1 : 0];
}

}  // namespace

DTensorForm::DTensorForm(Dims shape, DType dtype, Layout layout, std::vector<Component> components)
    : shape(std::move(shape)),
      dtype(dtype),
      layout(std::move(layout)),
      components(std::move(components)) {
  Hasher hasher;
  hasher.add_all(this->shape).add(dtype).add(this->layout.hash());
  for (const Component& c : this->components) hasher.add_all(c.form.strides).add(c.misalignment);
  hash = hasher.value();
}

DTensor::DTensor(std::shared_ptr<const DTensorForm> form, std::vector<Storage> storage)
    : data_(std::make_shared<const Data>(Data{std::move(form), std::move(storage)})) {}

DTensor::DTensor(const Tensor& tensor)
    : DTensor(assemble(tensor.shape(), tensor.dtype(), single_device_layout(tensor.memory()),
                       {tensor}, {{0, tensor.memory().ordinal}})) {}

void DTensor::refuse_use() {
  throw InvalidArgument("DTensor: it has been destroyed; call destroy() only after its last use");
}

Tensor DTensor::component(std::size_t index) const {
  const DTensorForm::Component& component = form()->components.at(index);
  return {storage()[index].buffer, storage()[index].data, dtype(), component.form,
          component.device_index};
}

DTensor assemble(const Dims& shape, DType dtype, const Layout& layout,
                 const std::vector<Tensor>& components,
                 const std::vector<std::pair<std::int64_t, std::int32_t>>& places) {
  std::vector<DTensorForm::Component> forms;
  std::vector<DTensor::Storage> storage;
  for (std::size_t i = 0; i < components.size(); ++i) {
    const Tensor& tensor = components[i];
    const auto misalignment = reinterpret_cast<std::uintptr_t>(tensor.data()) % kVectorBytes;
    forms.push_back({tensor.form(), places[i].first, places[i].second,
                     static_cast<std::uint8_t>(misalignment)});
    storage.push_back({tensor.buffer(), tensor.data()});
  }
  return {std::make_shared<const DTensorForm>(shape, dtype, layout, std::move(forms)),
          std::move(storage)};
}

}  // namespace shardmesh
