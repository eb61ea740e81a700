#include "shardmesh/checkpoint/staging.h"

#include <algorithm>

#include "shardmesh/checkpoint/copies.h"
#include "shardmesh/core/fail.h"

namespace shardmesh::checkpoint {

Queues queues_for(std::string_view operation, std::span<const DTensor> tensors,
                  const Streams& streams, Access access) {
  std::vector<Memory> memories;
  for (const DTensor& tensor : tensors) {
    for (const DTensorForm::Component& component : tensor.form()->components) {
      const Memory memory = component.form.memory;
      if (std::count(memories.begin(), memories.end(), memory) == 0) memories.push_back(memory);
    }
  }
  Queues queues(operation, streams, memories);
  if (queues.capturing()) {
    fail("{}: the stream is capturing a CUDA graph, which cannot hold files; call it outside",
         operation);
  }
  for (const DTensor& tensor : tensors) {
    for (const DTensor::Storage& storage : tensor.storage()) {
      storage.buffer->use(queues[storage.buffer->memory()], access);
    }
  }
  queues.mark();
  return queues;
}

char* Staging::reserve(std::int64_t bytes) {
  wait();
  return berth_.reserve(bytes);
}

void Staging::copy(std::vector<BoxOp> copies, std::span<void* const> bases, Memory memory) {
  if (!memory.is_gpu()) return copy_on_host(std::move(copies), bases);
  Backend& mover = backend(memory);
  const QueuePtr& queue = queues_[memory];
  berth_.use(queue);
  if (is_one_run(copies)) {
    const auto start = [&](const Operand& operand) {
      return static_cast<char*>(bases[operand.address.base]) + operand.address.offset;
    };
    const BoxOp& run = copies[0];
    return mover.copy(start(run.destinations[0]), start(run.sources[0]),
                      run.extent[0] * size_of(run.to), queue);
  }
  // The kernel reaches the pinned buffer over the bus, so the GPU needs no memory for this.
  programs_.push_back(mover.compile(std::move(copies), bases, Pointers::kFixed));
  programs_.back()->run(bases, queue);
}

void Staging::wait() {
  berth_.wait();
  programs_.clear();
}

}  // namespace shardmesh::checkpoint
