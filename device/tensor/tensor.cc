#include "shardmesh/device/tensor.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {
namespace {

void check_strides(const TensorForm& form, DType dtype) {
  if (form.strides.size() != form.shape.size()) {
    fail("Tensor: shape {} has strides {}; give one for each dimension, or none",
         to_string(form.shape), to_string(form.strides));
  }
  std::int64_t room = limits::kTensorBytes / size_of(dtype);
  for (std::size_t d = 0; d < form.shape.size(); ++d) {
    if (form.shape[d] <= 1) continue;
    const std::int64_t most = room / (form.shape[d] - 1);
    if (form.strides[d] > most || form.strides[d] < -most) {
      fail("Tensor: strides {} of shape {} overflow the address space; they count elements",
           to_string(form.strides), to_string(form.shape));
    }
    room -= std::abs(form.strides[d]) * (form.shape[d] - 1);
  }
}

}  // namespace

Range TensorForm::reach() const {
  if (num_elements(shape) == 0) return {};
  Range range{0, 1};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    (strides[d] < 0 ? range.start : range.stop) += strides[d] * (shape[d] - 1);
  }
  return range;
}

Tensor::Tensor(void* data, DType dtype, TensorForm form, std::shared_ptr<const void> owner,
               Stream stream)
    : data_(data), dtype_(dtype), form_(std::move(form)), device_index_(form_.memory.ordinal) {
  check_shape("Tensor", shape(), dtype);
  const bool empty = num_elements(shape()) == 0;
  const Dims dense = dense_strides(shape());
  if (strides().empty() || (empty && strides().size() == dense.size())) form_.strides = dense;
  check_strides(form_, dtype);
  // A stride that is never taken may be anything.
  for (std::size_t d = 0; d < dense.size(); ++d) {
    if (shape()[d] == 1) form_.strides[d] = dense[d];
  }
  if (data == nullptr && !empty) {
    fail("Tensor: shape {} has a null pointer; give the address of its memory", to_string(shape()));
  }
  const std::int64_t alignment = size_of(dtype) / (is_complex(dtype) ? 2 : 1);
  if (memory().is_gpu() && reinterpret_cast<std::uintptr_t>(data) % alignment != 0) {
    fail("Tensor: {} elements on a GPU must be aligned to {} bytes, and {} is not; copy the array",
         name(dtype), alignment, data);
  }
  const QueuePtr queue = backend(memory()).queue(stream);
  if (queue && !queue->capturing()) queue->mark();
  buffer_ = std::make_shared<Buffer>(memory(), std::move(owner),
                                     queue && queue->capturing() ? nullptr : queue);
}

Tensor::Tensor(std::shared_ptr<Buffer> buffer, void* data, DType dtype, TensorForm form,
               std::int32_t device_index)
    : buffer_(std::move(buffer)),
      data_(data),
      dtype_(dtype),
      form_(std::move(form)),
      device_index_(device_index) {}

void Tensor::set_tether(Tether tether) { buffer_->set_tether(std::move(tether)); }

void* Tensor::data() const {
  if (buffer_) buffer_->check_tether();
  return data_;
}

std::string Tensor::device() const {
  return fmt::format("{}:{}", memory().is_gpu() ? "GPU" : "CPU", device_index_);
}

void Tensor::lend_to(Stream stream) const { buffer_->lend(backend(memory()).queue(stream)); }

}  // namespace shardmesh
