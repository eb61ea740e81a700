#include "shardmesh/runtime/cuda/cuda_queue.h"

#include "shardmesh/runtime/cuda/context.h"

namespace shardmesh::cuda {
namespace {

/// While a blocking stream captures a graph, any other call on the default stream would spoil that.
cudaError_t probe_default_stream() {
  cudaStreamCaptureStatus unused = cudaStreamCaptureStatusNone;
  return cudaStreamIsCapturing(nullptr, &unused);
}

}  // namespace

Event::Event(int ordinal) : ordinal_(ordinal) {
  const DeviceScope scope(ordinal);
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreate");
}

Event::~Event() {
  const DeviceScope scope(ordinal_);
  cudaEventDestroy(event_);
}

bool Event::reached() {
  const DeviceScope scope(ordinal_);
  const OutsideCapture outside;
  const cudaError_t status = cudaEventQuery(event_);
  if (status == cudaErrorNotReady) return false;
  check(status, "queued work");
  return true;
}

std::shared_ptr<CudaQueue> CudaQueue::create(int ordinal, bool capturing) {
  const DeviceScope scope(ordinal);
  const OutsideCapture outside;
  auto queue = std::make_shared<CudaQueue>(ordinal, AllocationStream{}, capturing);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  queue->stream_.stream.handle = stream;
  queue->owned_ = true;
  unsigned long long id = 0;
  check(cudaStreamGetId(stream, &id), "cudaStreamGetId");
  queue->stream_.id = id;
  return queue;
}

CudaQueue::~CudaQueue() {
  if (!owned_) return;
  const DeviceScope scope(ordinal_);
  cudaStreamDestroy(handle());
}

QueuePtr CudaQueue::side() {
  const std::lock_guard lock(mutex_);
  if (!side_) side_ = create(ordinal_, capturing_);
  return side_;
}

// The default stream is never destroyed, so it is marked only when a mark is needed.
void CudaQueue::mark() {
  if (is_default()) return;
  const DeviceScope scope(ordinal_);
  check(cudaEventRecord(last_.handle(), handle()), "cudaEventRecord");
}

void CudaQueue::wait_for(Queue& other) {
  auto& earlier = static_cast<CudaQueue&>(other);
  if (earlier.is_default()) {
    const DeviceScope scope(earlier.ordinal_);
    check(cudaEventRecord(earlier.last_.handle(), nullptr), "cudaEventRecord");
  }
  const DeviceScope scope(ordinal_);
  check(cudaStreamWaitEvent(handle(), earlier.last_.handle()), "cudaStreamWaitEvent");
}

bool CudaQueue::idle() noexcept {
  const DeviceScope scope(ordinal_);
  const OutsideCapture outside;
  if (!is_default()) return cudaEventQuery(last_.handle()) != cudaErrorNotReady;
  return probe_default_stream() != cudaErrorStreamCaptureImplicit &&
         cudaStreamQuery(nullptr) != cudaErrorNotReady;
}

// The mark moves on with later work, and the stream may be gone, so a stream of our own waits for
// the mark and carries the marker.
std::unique_ptr<Marker> CudaQueue::marker() {
  auto event = std::make_unique<Event>(ordinal_);
  const DeviceScope scope(ordinal_);
  cudaStream_t carrier = handle();
  if (is_default()) {
    check(probe_default_stream(), "a wait for the default stream");
  } else if (!owned_) {
    const std::lock_guard lock(mutex_);
    if (!follower_) follower_ = create(ordinal_);
    follower_->wait_for(*this);
    carrier = follower_->handle();
  }
  check(cudaEventRecord(event->handle(), carrier), "cudaEventRecord");
  return event;
}

}  // namespace shardmesh::cuda
