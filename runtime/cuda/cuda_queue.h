#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>

#include "shardmesh/runtime/backend.h"

namespace shardmesh::cuda {

/// Owns a CUDA event.
class Event final : public Marker {
 public:
  explicit Event(int ordinal);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() override;

  cudaEvent_t handle() const { return event_; }
  bool reached() override;

 private:
  int ordinal_;
  cudaEvent_t event_ = nullptr;
};

class CudaQueue final : public Queue {
 public:
  CudaQueue(int ordinal, AllocationStream stream, bool capturing)
      : ordinal_(ordinal), stream_(stream), capturing_(capturing), last_(ordinal) {}
  CudaQueue(const CudaQueue&) = delete;
  CudaQueue& operator=(const CudaQueue&) = delete;
  ~CudaQueue() override;

  /// On a new stream that does not synchronise with the default one.
  static std::shared_ptr<CudaQueue> create(int ordinal, bool capturing = false);

  cudaStream_t handle() const { return static_cast<cudaStream_t>(stream_.stream.handle); }
  /// The queue for work that overlaps this one's.
  QueuePtr side();

  AllocationStream stream() const override { return stream_; }
  bool capturing() const override { return capturing_; }
  void mark() override;
  void wait_for(Queue& other) override;
  bool idle() noexcept override;
  std::unique_ptr<Marker> marker() override;

 private:
  bool is_default() const { return handle() == nullptr; }

  int ordinal_;
  AllocationStream stream_;
  bool owned_ = false;
  bool capturing_;
  Event last_;
  std::mutex mutex_;
  std::shared_ptr<CudaQueue> side_;
  std::shared_ptr<CudaQueue> follower_;
};

inline cudaStream_t stream_of(const QueuePtr& queue) {
  return static_cast<cudaStream_t>(queue->stream().stream.handle);
}

}  // namespace shardmesh::cuda
