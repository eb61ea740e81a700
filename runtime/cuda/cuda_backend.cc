#include <algorithm>
#include <cstring>
#include <map>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/fork.h"
#include "shardmesh/runtime/buffer.h"
#include "shardmesh/runtime/caching_allocator.h"
#include "shardmesh/runtime/cuda/box_kernel.h"
#include "shardmesh/runtime/cuda/context.h"
#include "shardmesh/runtime/cuda/cuda_queue.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {
namespace cuda {
namespace {

/// Puts the kernel's tables on a GPU without waiting for the caller's streams.
class Uploader {
 public:
  explicit Uploader(int ordinal) : ordinal_(ordinal), queue_(CudaQueue::create(ordinal)) {}

  /// The parts lie end to end in the result.
  std::unique_ptr<Buffer> upload(std::initializer_list<std::span<const std::byte>> parts) const {
    std::vector<std::byte> bytes;
    for (const auto part : parts) bytes.insert(bytes.end(), part.begin(), part.end());
    auto buffer = std::make_unique<Buffer>(Memory::gpu(ordinal_), bytes.size(), tables_, queue_);
    const DeviceScope scope(ordinal_);
    const OutsideCapture outside;
    check(cudaMemcpyAsync(buffer->data(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                          queue_->handle()),
          "cudaMemcpyAsync");
    check(cudaStreamSynchronize(queue_->handle()), "cudaStreamSynchronize");
    return buffer;
  }

 private:
  int ordinal_;
  std::shared_ptr<CudaQueue> queue_;
  std::shared_ptr<CachingAllocator> tables_ = std::make_shared<CachingAllocator>();
};

class CudaProgram final : public Program {
 public:
  CudaProgram(int ordinal, const Uploader& uploader, box::Table table, std::span<void* const> bases,
              Pointers pointers)
      : ordinal_(ordinal),
        uploader_(uploader),
        num_tiles_(static_cast<std::uint32_t>(table.tiles.size())),
        shared_bytes_(table.shared_bytes) {
    // The kernel gets only the bases that the table uses, or none if they are embedded.
    std::map<std::int32_t, std::int32_t> renumbered;
    for (box::View& view : table.views) {
      if (pointers == Pointers::kFixed) {
        view.offset += reinterpret_cast<std::intptr_t>(bases[view.base]);
        view.base = 0;
        continue;
      }
      const auto [entry, added] = renumbered.try_emplace(view.base, std::ssize(used_bases_));
      if (added) used_bases_.push_back(view.base);
      view.base = entry->second;
    }
    const auto tiles = std::as_bytes(std::span(table.tiles));
    const auto jobs = std::as_bytes(std::span(table.jobs));
    const auto views = std::as_bytes(std::span(table.views));
    table_ = uploader.upload({tiles, jobs, views, std::as_bytes(std::span(table.columns))});
    const char* start = static_cast<const char*>(table_->data());
    launch_.tiles = reinterpret_cast<const box::Tile*>(start);
    launch_.jobs = reinterpret_cast<const box::Job*>(start + tiles.size());
    launch_.views = reinterpret_cast<const box::View*>(start + tiles.size() + jobs.size());
    launch_.columns = reinterpret_cast<const box::Column*>(launch_.views + table.views.size());
  }

  void run(std::span<void* const> bases, const QueuePtr& queue) const override {
    box::Launch launch = launch_;
    const auto gather = [&](char** out) {
      for (const std::int64_t base : used_bases_) *out++ = static_cast<char*>(bases[base]);
    };
    std::unique_ptr<Buffer> far;
    if (used_bases_.size() <= box::kNearBases) {
      gather(launch.near_bases);
    } else {
      std::vector<char*> pointers(used_bases_.size());
      gather(pointers.data());
      far = uploader_.upload({std::as_bytes(std::span(pointers))});
      far->use(queue, Access::kRead);
      launch.far_bases = static_cast<char* const*>(far->data());
    }
    table_->use(queue, Access::kRead);
    const DeviceScope scope(ordinal_);
    check(box::launch_kernel(launch, num_tiles_, shared_bytes_, stream_of(queue)),
          "the launch of the box kernel");
    if (far) queue->mark();
  }

 private:
  int ordinal_;
  const Uploader& uploader_;
  std::uint32_t num_tiles_;
  std::uint32_t shared_bytes_;
  std::vector<std::int64_t> used_bases_;
  std::unique_ptr<Buffer> table_;
  box::Launch launch_{};
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int ordinal)
      : ordinal_(ordinal),
        uploader_(ordinal),
        default_queue_(std::make_shared<CudaQueue>(ordinal, AllocationStream{}, false)) {
    const DeviceScope scope(ordinal);
    if (const cudaError_t status = box::load_kernels(); status != cudaSuccess) {
      fail<Unavailable>(
          "GPU {} cannot load this build's kernels ({}); rebuild with CUDAARCHS set "
          "to its compute capability, 80 or more",
          ordinal, cudaGetErrorString(status));
    }
  }

  void* allocate(std::int64_t bytes) override {
    const DeviceScope scope(ordinal_);
    const OutsideCapture outside;
    void* block = nullptr;
    const cudaError_t status = cudaMalloc(&block, bytes);
    if (status != cudaErrorMemoryAllocation) check(status, "cudaMalloc");
    cudaGetLastError();
    return block;
  }

  void free(void* block) noexcept override {
    const DeviceScope scope(ordinal_);
    const OutsideCapture outside;
    cudaFree(block);
  }

  QueuePtr queue(Stream stream) override {
    if (fork_count_ != fork_count()) check(cudaErrorInitializationError, "a forked child");
    auto* handle = static_cast<cudaStream_t>(stream.handle);
    if (handle == nullptr || handle == cudaStreamLegacy) return default_queue_;
    const DeviceScope scope(ordinal_);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(handle, &capture), "cudaStreamIsCapturing");
    if (capture != cudaStreamCaptureStatusNone) {
      return std::make_shared<CudaQueue>(ordinal_, AllocationStream{stream}, true);
    }
    unsigned long long id = 0;
    check(cudaStreamGetId(handle, &id), "cudaStreamGetId");
    const std::lock_guard lock(mutex_);
    if (const auto found = queues_.find(id); found != queues_.end()) return found->second;
    constexpr std::size_t kFewQueues = 64;
    if (queues_.size() >= kFewQueues) {
      std::erase_if(queues_, [](auto& q) { return q.second.use_count() == 1 && q.second->idle(); });
    }
    return queues_[id] = std::make_shared<CudaQueue>(ordinal_, AllocationStream{stream, id}, false);
  }

  QueuePtr side_queue(const QueuePtr& main) override {
    return static_cast<CudaQueue&>(*main).side();
  }

  // A side queue's work is always joined to its main one.
  std::vector<std::unique_ptr<Marker>> own_work() override {
    std::vector<std::unique_ptr<Marker>> markers;
    markers.push_back(default_queue_->marker());
    const std::lock_guard lock(mutex_);
    for (const auto& entry : queues_) {
      if (!entry.second->idle()) markers.push_back(entry.second->marker());
    }
    return markers;
  }

  std::unique_ptr<Marker> all_work() override {
    auto event = std::make_unique<Event>(ordinal_);
    const DeviceScope scope(ordinal_);
    if (!record_context(event->handle())) check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    return event;
  }

  std::unique_ptr<Program> compile(std::vector<BoxOp> ops, std::span<void* const> bases,
                                   Pointers pointers) override {
    return std::make_unique<CudaProgram>(ordinal_, uploader_,
                                         box::make_table(std::move(ops), bases), bases, pointers);
  }

  void copy(void* to, const void* from, std::int64_t bytes, const QueuePtr& queue) override {
    const DeviceScope scope(ordinal_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(queue)), "cudaMemcpyAsync");
  }

 private:
  int ordinal_;
  std::uint32_t fork_count_ = fork_count();
  Uploader uploader_;
  QueuePtr default_queue_;
  std::mutex mutex_;
  std::map<std::uint64_t, QueuePtr> queues_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_gpu_backend(int ordinal) {
  return std::make_unique<cuda::CudaBackend>(ordinal);
}

}  // namespace shardmesh
