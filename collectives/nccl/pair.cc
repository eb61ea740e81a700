#include "shardmesh/collectives/nccl/pair.h"

#include <atomic>
#include <cstring>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/nccl/nccl_api.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/runtime/cuda/context.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh::nccl {
namespace {

constexpr std::chrono::milliseconds kSetupPoll(1);
/// A kernel that waits for a peer also holds up whoever synchronises the GPU.
constexpr std::chrono::milliseconds kKernelGrace(200);

/// Its destructor aborts the communicator, and may wait for the GPU.
class Connection {
 public:
  Connection(int gpu, bool sends) : gpu_(gpu), sends_(sends) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    const cuda::DeviceScope scope(gpu_);
    if (comm_ != nullptr) api_.CommAbort(comm_);
    cudaFree(greeting_);
  }

  /// NCCL connects at the first message, so this passes a byte. An abort before that has ended
  /// leaks NCCL's sockets, so it goes on for a while after it is `unwanted`.
  void open(const ncclUniqueId& id, const std::atomic<bool>& unwanted) {
    const cuda::DeviceScope scope(gpu_);
    const auto await = [&](std::chrono::milliseconds grace, const auto& done) {
      for (Clock::time_point wanted = Clock::now(); !is_ready() || !done();
           std::this_thread::sleep_for(kSetupPoll)) {
        if (!unwanted) wanted = Clock::now();
        if (Clock::now() - wanted > grace) throw CommunicationError("NCCL did not connect");
      }
    };
    const QueuePtr queue = make_gpu_queue(gpu_);
    cuda::check(cudaMalloc(&greeting_, 1), "cudaMalloc");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    accept(api_.CommInitRankConfig(&comm_, 2, id, sends_ ? 0 : 1, &config));
    await(kGrace, [] { return true; });
    post(greeting_, 1, queue);
    await(kGrace, [] { return true; });
    const std::unique_ptr<Marker> end = queue->marker();
    await(kKernelGrace, [&] { return end->reached(); });
  }

  void pass(const std::shared_ptr<char>& data, std::int64_t bytes, const QueuePtr& queue,
            const Pair::Patience& patience) {
    const cuda::DeviceScope scope(gpu_);
    const auto await = [&](const auto& done) {
      wait_until([&] {
        patience();
        return is_ready() && done();
      });
    };
    await([] { return true; });
    in_use_ = data;
    post(data.get(), bytes, queue);
    await([] { return true; });
    const std::unique_ptr<Marker> end = queue->marker();
    await([&] { return end->reached(); });
    await([] { return true; });  // A kernel that NCCL has given up on ends too.
    in_use_.reset();
  }

 private:
  void accept(ncclResult_t status) const {
    if (status != ncclInProgress) api_.check(status);
  }

  bool is_ready() const {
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

  const Api& api_ = Api::get();
  int gpu_;
  bool sends_;
  ncclComm_t comm_ = nullptr;
  void* greeting_ = nullptr;
  std::shared_ptr<char> in_use_;
  QueuePtr queue_;
};

class NcclPair final : public Pair {
 public:
  NcclPair(int gpu, const std::string& id_bytes, bool sends) {
    ncclUniqueId id;
    if (id_bytes.size() != sizeof(id)) throw CommunicationError("NCCL's id is malformed");
    std::memcpy(&id, id_bytes.data(), sizeof(id));
    opening_ = in_background([gpu, sends, id, unwanted = unwanted_] {
      auto connection = std::make_unique<Connection>(gpu, sends);
      connection->open(id, *unwanted);
      return connection;
    });
  }
  NcclPair(const NcclPair&) = delete;
  NcclPair& operator=(const NcclPair&) = delete;

  ~NcclPair() override {
    *unwanted_ = true;
    const bool has_passed = connection_ != nullptr;
    const std::future<void> ended =
        in_background([opening = std::move(opening_), open = std::move(connection_)]() mutable {
          opening = {};
          open.reset();
        });
    if (has_passed) ended.wait_for(kGrace);
  }

  void pass(const std::shared_ptr<char>& data, std::int64_t bytes, const QueuePtr& queue,
            const Patience& patience) override {
    if (!connection_) {
      while (opening_.wait_for(kSetupPoll) == std::future_status::timeout) patience();
      connection_ = opening_.get();
    }
    connection_->pass(data, bytes, queue, patience);
  }

 private:
  std::shared_ptr<std::atomic<bool>> unwanted_ = std::make_shared<std::atomic<bool>>(false);
  std::future<std::unique_ptr<Connection>> opening_;
  std::unique_ptr<Connection> connection_;
};

}  // namespace

std::unique_ptr<Pair> make_pair(int gpu, const std::string& id, bool sends) {
  return std::make_unique<NcclPair>(gpu, id, sends);
}

}  // namespace shardmesh::nccl
