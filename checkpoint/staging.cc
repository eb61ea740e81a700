#include "shardmesh/checkpoint/staging.h"

#include <algorithm>
#include <array>
#include <bit>

#include "shardmesh/checkpoint/copies.h"
#include "shardmesh/checkpoint/work.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/pinned.h"

namespace shardmesh::checkpoint {
namespace {

/// For a buffer that a GPU may still use, when waiting for it has failed.
void never_free(std::shared_ptr<char> buffer) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<char>>;
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(buffer));
}

}  // namespace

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

Staging::~Staging() {
  try {
    wait();
  } catch (...) {
    never_free(std::move(buffer_));
  }
}

char* Staging::reserve(std::int64_t bytes) {
  wait();
  if (bytes <= capacity_) return buffer_.get();
  buffer_.reset();
  capacity_ = 0;
  const auto size = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
  if (queues_.gpus().empty()) {
    buffer_ = allocate_pageable(size);
  } else {
    buffer_ = allocate_pinned(queues_.gpus()[0].first.ordinal, size);
  }
  capacity_ = size;
  return buffer_.get();
}

void Staging::copy(std::vector<BoxOp> copies, const char* from, char* to, Memory memory) {
  if (!memory.is_gpu()) return copy_on_host(std::move(copies), from, to);
  Backend& gpu = backend(memory);
  const QueuePtr& queue = queues_[memory];
  unsealed_ = true;
  if (is_one_run(copies)) {
    const BoxOp& run = copies[0];
    gpu.copy(to + run.destinations[0].address.offset, from + run.sources[0].address.offset,
             run.extent[0] * size_of(run.to), queue);
    return;
  }
  // The kernel reaches the pinned buffer over the bus, so the GPU needs no memory for this.
  const std::array<void*, 2> bases = {const_cast<char*>(from), to};
  programs_.push_back(gpu.compile(std::move(copies), bases, Pointers::kFixed));
  programs_.back()->run(bases, queue);
}

void Staging::seal() {
  if (!unsealed_) return;
  queues_.mark();
  for (const auto& gpu : queues_.gpus()) markers_.push_back(gpu.second->marker());
  unsealed_ = false;
}

void Staging::wait() {
  seal();
  for (; !markers_.empty(); markers_.pop_back()) session_.wait(*markers_.back());
  programs_.clear();
}

}  // namespace shardmesh::checkpoint
