#include "shardmesh/sync/data/porter.h"

#include <thread>

#include "shardmesh/core/contains.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/device/exec/queues.h"
#include "shardmesh/device/tensor/end.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh::sync {
namespace {

constexpr std::chrono::microseconds kLongestSleep(50);

}  // namespace

Porter::Porter(Memory memory, std::shared_ptr<CachingAllocator> pool)
    : memory_(memory),
      pool_(std::move(pool)),
      queue_(memory.is_gpu() ? make_gpu_queue(memory.ordinal) : nullptr) {}

std::shared_ptr<char> Porter::take(Memory memory, std::int64_t bytes) const {
  return {
      static_cast<char*>(pool_->allocate(memory, bytes, {})),
      [pool = pool_, memory, bytes](char* block) { pool->deallocate(block, memory, bytes, {}); }};
}

const std::shared_ptr<char>& Porter::gpu_room() {
  if (!gpu_room_) gpu_room_ = take(memory_, kGpuParcelBytes);
  return gpu_room_;
}

char* Porter::host_room() {
  if (!host_room_) host_room_ = take(Memory::host(), kHostParcelBytes);
  return host_room_.get();
}

void Porter::rest() {
  gpu_room_.reset();
  host_room_.reset();
}

void Porter::finish(const std::function<void()>& work) const {
  if (!queue_) return work();
  // No interrupt ends this wait, since the caller goes on to reuse the memory.
  const auto drain = [&] {
    const std::unique_ptr<Marker> end = queue_->marker();
    while (!end->reached()) std::this_thread::yield();
  };
  try {
    work();
  } catch (...) {
    drain();
    throw;
  }
  queue_->mark();
  drain();
}

void Porter::pack(const Parcels& parcels, std::size_t parcel, char* host) {
  if (!memory_.is_gpu()) return parcels.run(parcel, host, nullptr);
  finish([&] {
    parcels.run(parcel, gpu_room().get(), queue_);
    backend(memory_).copy(host, gpu_room_.get(), parcels.bytes(parcel), queue_);
  });
}

void Porter::unpack(const Parcels& parcels, std::size_t parcel, char* host) {
  if (!memory_.is_gpu()) return parcels.run(parcel, host, nullptr);
  finish([&] {
    backend(memory_).copy(gpu_room().get(), host, parcels.bytes(parcel), queue_);
    parcels.run(parcel, gpu_room_.get(), queue_);
  });
}

void Porter::run_on_gpu(const Parcels& parcels, std::size_t parcel) {
  finish([&] { parcels.run(parcel, gpu_room().get(), queue_); });
}

void Porter::run(Copies& copies) {
  if (!copies.empty()) finish([&] { copies.run(memory_, queue_); });
}

Buffers::Buffers(const Parts& parts) {
  for (const auto& entry : parts) {
    End(entry.second.view).for_each_stored([&](const DTensor& tensor) {
      for (const DTensor::Storage& storage : tensor.storage()) {
        if (!all_.empty() && all_.back().second == storage.buffer) continue;
        all_.emplace_back(entry.first, storage.buffer);
        if (!contains(memories_, storage.buffer->memory()))
          memories_.push_back(storage.buffer->memory());
      }
    });
  }
}

void Buffers::await(std::string_view operation, const Streams& streams, Access access,
                    const std::function<void()>& patience) const {
  const Queues queues(operation, streams, memories_);
  if (queues.capturing())
    throw InvalidArgument(std::string(operation) + ": it cannot be captured in a CUDA graph");
  for (const auto& entry : all_) {
    Buffer& buffer = *entry.second;
    for_name(operation, entry.first, [&] { buffer.use(queues[buffer.memory()], access); });
  }
  queues.mark();
  for (const auto& gpu : queues.gpus()) {
    const std::unique_ptr<Marker> end = gpu.second->marker();
    wait_until([&] { return end->reached() || (patience(), false); }, kLongestSleep);
  }
}

}  // namespace shardmesh::sync
