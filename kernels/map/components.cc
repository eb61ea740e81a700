#include "shardmesh/kernels/map/components.h"

#include "shardmesh/device/exec/engine.h"
#include "shardmesh/device/exec/queues.h"
#include "shardmesh/device/exec/resources.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh::kernels {
namespace {

Operand operand_of(const Tensor& tensor, std::int32_t base) {
  Operand operand{{base, 0}, tensor.strides()};
  for (std::int64_t& stride : operand.strides) stride *= size_of(tensor.dtype());
  return operand;
}

/// With no source, writes the identity of a sum or a product.
void run_box(const Tensor* from, const Tensor& to, Reduction reduction, const Streams& streams) {
  if (num_elements(to.shape()) == 0) return;
  const Queues queues("kernel", streams, {to.memory()});
  const QueuePtr& queue = queues[to.memory()];
  BoxOp op{to.shape(), {}, {operand_of(to, 0)}, to.dtype(), to.dtype(), reduction};
  std::vector<void*> bases = {to.data()};
  if (from != nullptr) {
    op.sources.push_back(operand_of(*from, 1));
    bases.push_back(from->data());
    from->buffer()->use(queue, Access::kRead);
  }
  to.buffer()->use(queue, Access::kWrite);
  op.merge_dims();
  const auto program = backend(to.memory()).compile({op}, bases, Pointers::kFixed);
  program->run(bases, queue);
  queues.mark();
}

/// The bits of a real dtype's largest or smallest value.
std::uint64_t extreme(DType dtype, bool largest) {
  const std::uint64_t sign = std::uint64_t{1} << (8 * size_of(dtype) - 1);
  const auto float_bits = [&](std::uint64_t positive) { return positive | (largest ? 0 : sign); };
  switch (dtype) {
    case DType::kBool:
      return largest ? 1 : 0;
    case DType::kInt8:
    case DType::kInt16:
    case DType::kInt32:
    case DType::kInt64:
      return largest ? sign - 1 : sign;
    case DType::kFloat8E4M3FN:  // It has no infinity.
      return float_bits(0x7e);
    case DType::kFloat8E5M2:
      return float_bits(0x7c);
    case DType::kFloat16:
      return float_bits(0x7c00);
    case DType::kBFloat16:
      return float_bits(0x7f80);
    case DType::kFloat32:
      return float_bits(0x7f800000);
    case DType::kFloat64:
      return float_bits(0x7ff0000000000000);
    default:
      return largest ? UINT64_MAX : 0;
  }
}

}  // namespace

void copy_component(const Tensor& from, const Tensor& to, const Streams& streams) {
  run_box(&from, to, Reduction::kSum, streams);
}

void fill_identity(Device& device, const Tensor& to, Reduction reduction, const Streams& streams) {
  if (enters_with_identity(reduction)) return run_box(nullptr, to, reduction, streams);
  check_reducible("kernel", to.dtype(), reduction);
  if (num_elements(to.shape()) == 0) return;
  std::uint64_t bits = extreme(to.dtype(), reduction == Reduction::kMin);
  const Tensor one = device.copy(Tensor(&bits, to.dtype(), {}), to.memory(), streams);
  const Tensor all(one.buffer(), one.data(), to.dtype(),
                   {to.shape(), Dims(to.shape().size(), 0), to.memory()}, to.memory().ordinal);
  copy_component(all, to, streams);
}

Tensor identity_tensor(Device& device, const Dims& shape, DType dtype, Memory memory,
                       Reduction reduction) {
  const auto buffer = std::make_shared<Buffer>(
      memory, std::max<std::int64_t>(num_elements(shape) * size_of(dtype), 1),
      Engine::of(device).resources()->allocator, backend(memory).queue({}));
  Tensor tensor(buffer, buffer->data(), dtype, {shape, dense_strides(shape), memory},
                memory.ordinal);
  fill_identity(device, tensor, reduction, {});
  return tensor;
}

}  // namespace shardmesh::kernels
