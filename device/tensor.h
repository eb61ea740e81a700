#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "shardmesh/core/shape.h"
#include "shardmesh/runtime/memory.h"
#include "shardmesh/runtime/tether.h"

namespace shardmesh {

class Buffer;

#pragma GCC visibility push(default)

enum class Mutability : std::uint8_t {
  kWritable,
  kFrozen,    ///< Its owner treats it as constant, as JAX does, though the pages can be written.
  kReadOnly,  ///< A write may fault.
};

/// How a Tensor's elements lie, whatever its address.
struct TensorForm {
  Dims shape;
  Dims strides;  ///< In elements; may be zero or negative.
  Memory memory;
  Mutability mutability = Mutability::kWritable;

  /// The offsets from the first element of the lowest, and past the highest, in elements.
  Range reach() const;
  bool operator==(const TensorForm&) const = default;
};

/// A strided view of memory on one device: a whole array, or one component of a DTensor. Copies
/// share the memory and keep it alive. Threads may share it.
class Tensor {
 public:
  /// Views the caller's memory, whose content is ready in the order of `stream`. The library keeps
  /// `owner` until its queued work is done with the memory; with none, the caller sees to that.
  /// Empty strides mean row-major. Throws InvalidArgument.
  Tensor(void* data, DType dtype, TensorForm form, std::shared_ptr<const void> owner = nullptr,
         Stream stream = {});
  /// For memory that its owner may free or move: any later use then throws InvalidArgument. Call it
  /// before the tensor is used or copied.
  void set_tether(Tether tether);
  /// Views part of a buffer; unchecked.
  Tensor(std::shared_ptr<Buffer> buffer, void* data, DType dtype, TensorForm form,
         std::int32_t device_index);

  /// The element at index 0. Use it on a stream only after `lend_to`.
  void* data() const;
  DType dtype() const { return dtype_; }
  const TensorForm& form() const { return form_; }
  const Dims& shape() const { return form_.shape; }
  const Dims& strides() const { return form_.strides; }
  Memory memory() const { return form_.memory; }
  bool read_only() const { return form_.mutability != Mutability::kWritable; }
  std::int64_t num_bytes() const { return num_elements(shape()) * size_of(dtype_); }
  /// "CPU:3" or "GPU:0": the logical device for a component, and else the physical one.
  std::string device() const;
  const std::shared_ptr<Buffer>& buffer() const { return buffer_; }

  /// Makes later work on `stream` wait for the library's on this memory, and keeps the memory from
  /// reuse until that later work is done too. Does nothing for host memory.
  void lend_to(Stream stream) const;

 private:
  std::shared_ptr<Buffer> buffer_;
  void* data_;
  DType dtype_;
  TensorForm form_;
  std::int32_t device_index_;
};

#pragma GCC visibility pop

}  // namespace shardmesh
