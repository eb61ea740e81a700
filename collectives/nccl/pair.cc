#include "shardmesh/collectives/nccl/pair.h"

#include <malloc.h>

#include <cstring>
#include <mutex>
#include <utility>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/nccl/nccl_api.h"
#include "shardmesh/core/per_process.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/runtime/cuda/context.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh::nccl {
namespace {

constexpr std::chrono::milliseconds kPairPoll(1);

/// Becomes ready when a pair is dropped, and then holds a `delay_exit()`.
using Dropped = std::future<std::shared_ptr<void>>;

/// NCCL takes 100 MB from malloc for each communicator, on threads of its own, and touches little
/// of it. From glibc's arenas, all that would be cleared, and kept after the abort. So while any
/// pair connects, large blocks come straight from the system.
class LargeBlocksMapped {
 public:
  LargeBlocksMapped() { change(1); }
  LargeBlocksMapped(const LargeBlocksMapped&) = delete;
  LargeBlocksMapped& operator=(const LargeBlocksMapped&) = delete;
  ~LargeBlocksMapped() { change(-1); }

 private:
  struct Users {
    std::mutex mutex;
    int count = 0;
  };

  static void change(int step) {
    constexpr int kFirstThreshold = 128 << 10;
    // Glibc itself reaches this one as large blocks are freed.
    constexpr int kLastThreshold = 32 << 20;
    if (environment("MALLOC_MMAP_THRESHOLD_")) return;
    auto& users = per_process<Users>();
    const std::lock_guard lock(users.mutex);
    users.count += step;
    mallopt(M_MMAP_THRESHOLD, users.count > 0 ? kFirstThreshold : kLastThreshold);
    mallopt(M_TRIM_THRESHOLD, 2 * kLastThreshold);
  }
};

/// What a pair shares with its thread.
///
/// A kernel whose peer has died spins until it is aborted. Meanwhile, a thread that waits for the
/// GPU inside the driver can hold up the CUDA calls of all others. So from the launch to the abort,
/// the threads that decide on an abort make no CUDA call.
class PairEnd {
 public:
  PairEnd(int gpu, bool sends) : gpu_(gpu), sends_(sends) {}

  /// NCCL connects at the first message, so this passes a byte.
  void connect(const ncclUniqueId& id, const Dropped& dropped) {
    const LargeBlocksMapped mapped;
    const auto while_wanted = [&] {
      if (dropped.wait_for(kPairPoll) == std::future_status::ready)
        throw CommunicationError("NCCL's communicator was dropped");
    };
    const QueuePtr queue = make_gpu_queue(gpu_);
    cuda::check(cudaMalloc(&greeting_, 1), "cudaMalloc");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    accept(api_.CommInitRankConfig(&comm_, 2, id, sends_ ? 0 : 1, &config));
    while (!is_idle()) while_wanted();
    post(greeting_, 1, queue);
    while (!is_idle()) while_wanted();
    // A kernel that waits for the peer holds up whoever synchronises the GPU.
    follow_kernel();
    for (Stopwatch watch; !is_ready(kernel_) || !is_idle(); while_wanted()) {
      if (watch.read() > kGrace.count()) throw CommunicationError("NCCL's peer fell silent");
    }
    kernel_.get();
  }

  void pass(const std::shared_ptr<char>& data, std::int64_t bytes, const QueuePtr& queue,
            const Pair::Patience& patience) {
    const auto await = [&](const auto& done) {
      wait_until([&] {
        patience();
        return is_idle() && done();
      });
    };
    in_use_ = data;
    post(data.get(), bytes, queue);
    await([] { return true; });
    follow_kernel();
    await([&] { return is_ready(kernel_); });
    kernel_.get();
    await([] { return true; });  // A kernel that NCCL has given up on ends too.
    in_use_.reset();
  }

  /// May wait for the GPU.
  void abort() {
    if (comm_ != nullptr) api_.CommAbort(comm_);
    if (kernel_.valid()) kernel_.wait();
    cudaFree(greeting_);
    in_use_.reset();
    queue_.reset();
  }

 private:
  void accept(ncclResult_t status) const {
    if (status != ncclInProgress) api_.check(status);
  }

  bool is_idle() const {
    ncclResult_t state = ncclSuccess;
    api_.check(api_.CommGetAsyncError(comm_, &state));
    accept(state);
    return state == ncclSuccess;
  }

  void post(void* data, std::int64_t bytes, const QueuePtr& queue) {
    queue_ = queue;
    auto* const stream = static_cast<cudaStream_t>(queue->stream().stream.handle);
    accept(sends_ ? api_.Send(data, bytes, ncclUint8, 1, comm_, stream)
                  : api_.Recv(data, bytes, ncclUint8, 0, comm_, stream));
  }

  void follow_kernel() {
    kernel_ = in_background([queue = queue_] {
      const std::unique_ptr<Marker> end = queue->marker();
      wait_until([&] { return end->reached(); });
    });
  }

  const Api& api_ = Api::get();
  int gpu_;
  bool sends_;
  ncclComm_t comm_ = nullptr;
  void* greeting_ = nullptr;
  std::shared_ptr<char> in_use_;
  QueuePtr queue_;
  std::future<void> kernel_;
};

class NcclPair final : public Pair {
 public:
  NcclPair(int gpu, const std::string& id_bytes, bool sends)
      : gpu_(gpu), end_(std::make_shared<PairEnd>(gpu, sends)) {
    ncclUniqueId id;
    if (id_bytes.size() != sizeof(id)) throw CommunicationError("NCCL's id is malformed");
    std::memcpy(&id, id_bytes.data(), sizeof(id));
    std::promise<void> connected;
    connected_ = connected.get_future();
    in_background([gpu, end = end_, id, connected = std::move(connected),
                   dropped = dropping_.get_future()]() mutable {
      const cuda::DeviceScope scope(gpu);
      const cuda::OutsideCapture outside;
      try {
        end->connect(id, dropped);
        connected.set_value();
        dropped.wait();
      } catch (const Error& error) {
        connected.set_exception(std::make_exception_ptr(CommunicationError(error.what())));
      }
      end->abort();
      dropped.get().reset();
    });
  }
  NcclPair(const NcclPair&) = delete;
  NcclPair& operator=(const NcclPair&) = delete;

  ~NcclPair() override { drop(); }

  bool is_connected() const override {
    if (!is_ready(connected_)) return false;
    connected_.get();
    return true;
  }

  void pass(const std::shared_ptr<char>& data, std::int64_t bytes, const QueuePtr& queue,
            const Patience& patience) override {
    if (!end_) throw CommunicationError("NCCL's communicator was dropped");
    const cuda::DeviceScope scope(gpu_);
    try {
      end_->pass(data, bytes, queue, patience);
    } catch (...) {
      drop();  // The caller's cleaning up may wait for the kernel.
      throw;
    }
  }

 private:
  void drop() {
    if (std::exchange(end_, nullptr)) dropping_.set_value(delay_exit());
  }

  int gpu_;
  std::shared_ptr<PairEnd> end_;
  std::shared_future<void> connected_;
  std::promise<std::shared_ptr<void>> dropping_;
};

}  // namespace

std::unique_ptr<Pair> make_pair(int gpu, const std::string& id, bool sends) {
  return std::make_unique<NcclPair>(gpu, id, sends);
}

}  // namespace shardmesh::nccl
