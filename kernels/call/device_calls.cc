#include "shardmesh/kernels/call/device_calls.h"

#include <algorithm>
#include <utility>

#include "shardmesh/kernels/call/runtime.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh::kernels {

void launch_all(std::span<const DeviceCall> calls, std::span<const DTensor> tensors,
                std::size_t num_read, const Queues& queues) {
  if (calls.empty()) return;
  const std::shared_ptr<Runtime> runtime = Runtime::shared();
  std::vector<BufferRef> buffers;
  buffers.reserve(calls.size() * tensors.size());
  for (const DeviceCall& call : calls) {
    for (const auto& [t, bytes] : call.buffers) {
      buffers.push_back({tensors[t].storage()[call.component].data, bytes});
    }
  }
  std::vector<Runtime::Ready> launches;
  launches.reserve(calls.size());
  std::span<const BufferRef> rest(buffers);
  for (const DeviceCall& call : calls) {
    const Site site{&cuda_driver(call.memory.ordinal), rest.first(call.buffers.size()),
                    queues[call.memory]->stream().stream};
    launches.push_back(runtime->prepare(call.call, site));
    rest = rest.subspan(call.buffers.size());
  }

  for (std::size_t t = 0; t < tensors.size(); ++t) {
    const Buffer* last = nullptr;
    for (const DeviceCall& call : calls) {
      Buffer* buffer = tensors[t].storage()[call.component].buffer.get();
      if (std::exchange(last, buffer) == buffer) continue;
      const Mutability mutability = tensors[t].form()->components[call.component].form.mutability;
      const bool written = t >= num_read && mutability == Mutability::kWritable;
      buffer->use(queues[call.memory], written ? Access::kWrite : Access::kRead);
    }
  }
  try {
    for (const Runtime::Ready& launch : launches) runtime->run(launch);
  } catch (...) {
    queues.mark();  // The earlier launches still use the memory.
    throw;
  }
  queues.mark();
}

bool is_dense(const TensorForm& form) {
  return num_elements(form.shape) == 0 || form.strides == dense_strides(form.shape);
}

std::vector<Memory> memories_of(const DTensorForm& form) {
  std::vector<Memory> memories;
  for (const DTensorForm::Component& component : form.components) {
    if (std::count(memories.begin(), memories.end(), component.form.memory) == 0) {
      memories.push_back(component.form.memory);
    }
  }
  return memories;
}

}  // namespace shardmesh::kernels
