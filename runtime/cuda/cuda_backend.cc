#include <algorithm>
#include <map>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/fork.h"
#include "shardmesh/runtime/cuda/context.h"
#include "shardmesh/runtime/cuda/cuda_program.h"
#include "shardmesh/runtime/cuda/cuda_queue.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {
namespace cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int ordinal)
      : ordinal_(ordinal),
        uploader_(ordinal),
        default_queue_(std::make_shared<CudaQueue>(ordinal, AllocationStream{}, false)) {}

  void* allocate(std::int64_t bytes) override {
    const DeviceScope scope(ordinal_);
    const OutsideCapture outside;
    void* block = nullptr;
    const cudaError_t status = cudaMalloc(&block, bytes);
    if (status != cudaErrorMemoryAllocation) check(status, "cudaMalloc");
    cudaGetLastError();
    return block;
  }

  // cudaFree waits for the queued work that may still use the block.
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
    if (const std::optional<int> gpu = gpu_of(handle); gpu && *gpu != ordinal_) {
      fail("the stream is on GPU {}, but the work is on GPU {}; give a stream of that GPU", *gpu,
           ordinal_);
    }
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
    return compile_program(uploader_, std::move(ops), bases, pointers);
  }

  void copy(void* to, const void* from, std::int64_t bytes, const QueuePtr& queue) override {
    const DeviceScope scope(ordinal_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(queue)), "cudaMemcpyAsync");
  }

  const Uploader& uploader() const { return uploader_; }

 private:
  int ordinal_;
  std::uint32_t fork_count_ = fork_count();
  Uploader uploader_;
  QueuePtr default_queue_;
  std::mutex mutex_;
  std::map<std::uint64_t, QueuePtr> queues_;
};

}  // namespace

const Uploader& uploader_of(int ordinal) {
  return static_cast<const CudaBackend&>(backend(Memory::gpu(ordinal))).uploader();
}

}  // namespace cuda

QueuePtr make_gpu_queue(int ordinal) {
  backend(Memory::gpu(ordinal));
  return cuda::CudaQueue::create(ordinal);
}

std::unique_ptr<Backend> make_gpu_backend(int ordinal) {
  return std::make_unique<cuda::CudaBackend>(ordinal);
}

}  // namespace shardmesh
