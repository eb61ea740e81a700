#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "shardmesh/runtime/buffer.h"
#include "shardmesh/runtime/caching_allocator.h"
#include "shardmesh/sync/data/parcels.h"

namespace shardmesh::sync {

/// A parcel in host memory stays in the caches between its two copies. NCCL needs larger ones.
inline constexpr std::int64_t kHostParcelBytes = std::int64_t{4} << 20;
inline constexpr std::int64_t kGpuParcelBytes = std::int64_t{32} << 20;
/// The parcels in a ring of shared memory: one is packed while the other is unpacked.
inline constexpr std::size_t kRingSlots = 2;

inline std::int64_t parcel_bytes(wire::Route route) {
  return route == wire::NCCL || route == wire::CUDA_IPC ? kGpuParcelBytes : kHostParcelBytes;
}

/// Moves parcels in and out of one memory, on a stream of its own. One thread uses it, and its work
/// has ended whenever a call returns.
class Porter {
 public:
  Porter(Memory memory, std::shared_ptr<CachingAllocator> pool);

  Memory memory() const { return memory_; }
  const QueuePtr& queue() const { return queue_; }
  Streams streams() const { return queue_ ? Streams{queue_->stream().stream} : Streams(); }
  /// Room for a parcel in each memory, which it takes from the pool at first use.
  const std::shared_ptr<char>& gpu_room();
  char* host_room();
  /// Gives both back.
  void rest();

  /// Between the items and `host`, by way of `gpu_room` if they are on a GPU.
  void pack(const Parcels& parcels, std::size_t parcel, char* host);
  void unpack(const Parcels& parcels, std::size_t parcel, char* host);
  /// Packs into `gpu_room`, or unpacks from it.
  void run_on_gpu(const Parcels& parcels, std::size_t parcel);
  void run(Copies& copies);
  /// Runs work that uses the queue, and waits for it even if it throws.
  void finish(const std::function<void()>& work) const;

 private:
  std::shared_ptr<char> take(Memory memory, std::int64_t bytes) const;

  Memory memory_;
  std::shared_ptr<CachingAllocator> pool_;
  QueuePtr queue_;
  std::shared_ptr<char> gpu_room_;
  std::shared_ptr<char> host_room_;
};

/// The buffers behind some parts, which it keeps alive.
class Buffers {
 public:
  Buffers() = default;
  explicit Buffers(const Parts& parts);

  /// Waits until the work that is queued on `streams`, and the library's, allows this access.
  /// Throws InvalidArgument, naming the tensor, if an owner has freed its memory.
  void await(std::string_view operation, const Streams& streams, Access access,
             const std::function<void()>& patience) const;

 private:
  std::vector<std::pair<std::string, std::shared_ptr<Buffer>>> all_;
  std::vector<Memory> memories_;
};

}  // namespace shardmesh::sync
