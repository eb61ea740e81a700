#include "shardmesh/device/dlpack.h"

#include <array>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"

namespace shardmesh::dlpack {
namespace {

struct View {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct Legacy {
  View view;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  View view;
};

constexpr std::uint64_t kReadOnlyFlag = 1;
constexpr std::uint64_t kCopiedFlag = 2;

/// By DType.
constexpr std::array<std::uint8_t, kNumDTypes> kTypeCodes = {6, 0, 0, 0, 0, 1, 1,  1,  1,  10, 12,
                                                             2, 4, 2, 2, 5, 5, 14, 11, 13, 17};

std::uint16_t lanes_of(DType dtype) { return dtype == DType::kFloat4E2M1FNx2 ? 2 : 1; }

DType dtype_of(const View& view) {
  for (int t = 0; t < kNumDTypes; ++t) {
    const auto dtype = static_cast<DType>(t);
    if (kTypeCodes[t] == view.type_code && lanes_of(dtype) == view.lanes &&
        size_of(dtype) * 8 == std::int64_t{view.bits} * view.lanes)
      return dtype;
  }
  fail(
      "DLPack: type code {} with {} bits and {} lanes is not a supported dtype; view the array as "
      "an integer type of the same size",
      view.type_code, view.bits, view.lanes);
}

Memory memory_of(const View& view) {
  if (view.device_type == kCpu || view.device_type == kCudaHost) return Memory::host();
  if (view.device_type == kCuda || view.device_type == kCudaManaged) {
    return Memory::gpu(view.device_id);
  }
  fail("DLPack: device type {} is neither the CPU nor CUDA; move the array to one of them",
       view.device_type);
}

template <class Managed>
struct Export {
  explicit Export(Tensor exported) : tensor(std::move(exported)) {
    managed.view = {
        tensor.num_bytes() > 0 ? tensor.data() : nullptr,  // As DLPack asks.

        tensor.memory().is_gpu() ? kCuda : kCpu,
        tensor.memory().ordinal,
        static_cast<std::int32_t>(tensor.shape().size()),
        kTypeCodes.at(static_cast<std::size_t>(tensor.dtype())),
        static_cast<std::uint8_t>(size_of(tensor.dtype()) * 8 / lanes_of(tensor.dtype())),
        lanes_of(tensor.dtype()),
        tensor.shape().data(),
        tensor.strides().data(),
        0};
    managed.context = this;
    managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->context); };
  }

  Tensor tensor;
  Managed managed{};
};

}  // namespace

Tensor from_managed(void* managed, Abi abi, Stream stream, Mutability least) {
  std::shared_ptr<void> owner(managed, [abi](void* self) { release(self, abi); });
  const auto* versioned = abi == Abi::kVersioned ? static_cast<const Versioned*>(managed) : nullptr;
  if (versioned != nullptr && versioned->major != 1) {
    fail("DLPack: version {}.{} is not supported; ask the producer for version 1", versioned->major,
         versioned->minor);
  }
  const View& view = versioned != nullptr ? versioned->view : static_cast<Legacy*>(managed)->view;
  if (view.rank < 0 || view.rank > limits::kTensorRank) {
    fail("DLPack: rank {} is outside the limits of 0 to {}; merge some dimensions", view.rank,
         limits::kTensorRank);
  }
  TensorForm form{Dims(view.shape, view.shape + view.rank), {}, memory_of(view), least};
  if (view.strides != nullptr) form.strides.assign(view.strides, view.strides + view.rank);
  // A write to a copy would never reach the caller's array.
  if (versioned != nullptr && (versioned->flags & (kReadOnlyFlag | kCopiedFlag)) != 0 &&
      least == Mutability::kWritable) {
    form.mutability = Mutability::kReadOnly;
  }
  char* data = view.data == nullptr ? nullptr : static_cast<char*>(view.data) + view.byte_offset;
  return {data, dtype_of(view), std::move(form), std::move(owner), stream};
}

void* to_managed(const Tensor& tensor, Abi abi, bool is_copy) {
  if (abi == Abi::kLegacy) return &(new Export<Legacy>(tensor))->managed;
  Versioned& managed = (new Export<Versioned>(tensor))->managed;
  managed.major = 1;
  managed.minor = 1;
  managed.flags = (tensor.read_only() ? kReadOnlyFlag : 0) | (is_copy ? kCopiedFlag : 0);
  return &managed;
}

void release(void* managed, Abi abi) {
  const auto call = [](auto* self) {
    if (self->deleter != nullptr) self->deleter(self);
  };
  if (abi == Abi::kLegacy) return call(static_cast<Legacy*>(managed));
  call(static_cast<Versioned*>(managed));
}

}  // namespace shardmesh::dlpack
