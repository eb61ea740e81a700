#include "shardmesh/collectives/nccl/pair.h"

#include <cstring>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/nccl/nccl_api.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/runtime/cuda/context.h"

namespace shardmesh::nccl {
namespace {

class NcclPair final : public Pair {
 public:
  NcclPair(int gpu, const std::string& id_bytes, bool sends) : gpu_(gpu), sends_(sends) {
    ncclUniqueId id;
    if (id_bytes.size() != sizeof(id)) throw CommunicationError("NCCL's id is malformed");
    std::memcpy(&id, id_bytes.data(), sizeof(id));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const cuda::DeviceScope scope(gpu_);
    accept(api_.CommInitRankConfig(&comm_, 2, id, sends ? 0 : 1, &config));
  }
  NcclPair(const NcclPair&) = delete;
  NcclPair& operator=(const NcclPair&) = delete;

  ~NcclPair() override {
    in_background([comm = comm_, gpu = gpu_, data = in_use_, queue = queue_] {
      const cuda::DeviceScope scope(gpu);
      Api::get().CommAbort(comm);
    }).wait_for(kGrace);
  }

  void pass(const std::shared_ptr<char>& data, std::int64_t bytes, const QueuePtr& queue,
            const Patience& patience) override {
    const cuda::DeviceScope scope(gpu_);
    const auto await = [&](const auto& done) {
      wait_until([&] {
        patience();
        ncclResult_t state = ncclSuccess;
        api_.check(api_.CommGetAsyncError(comm_, &state));
        accept(state);
        return state == ncclSuccess && done();
      });
    };
    await([] { return true; });
    in_use_ = data;
    queue_ = queue;
    auto* const stream = static_cast<cudaStream_t>(queue->stream().stream.handle);
    accept(sends_ ? api_.Send(data.get(), bytes, ncclUint8, 1, comm_, stream)
                  : api_.Recv(data.get(), bytes, ncclUint8, 0, comm_, stream));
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

  const Api& api_ = Api::get();
  int gpu_;
  bool sends_;
  ncclComm_t comm_ = nullptr;
  std::shared_ptr<char> in_use_;
  QueuePtr queue_;
};

}  // namespace

std::unique_ptr<Pair> make_pair(int gpu, const std::string& id, bool sends) {
  return std::make_unique<NcclPair>(gpu, id, sends);
}

}  // namespace shardmesh::nccl
