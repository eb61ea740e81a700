#include <algorithm>
#include <map>

#include "shardmesh/collectives/nccl/nccl_api.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/core/error.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/runtime/cuda/context.h"

namespace shardmesh::nccl {
namespace {

/// One thread makes both ends of every call, so it can neither disagree nor wait for a peer.
class LocalLink final : public Link {
 public:
  void begin(const std::vector<std::int32_t>& gpus) {
    current_ = groups_.find(gpus);
    if (current_ != groups_.end()) return;
    const cuda::DeviceScope scope(gpus[0]);
    std::vector<ncclComm_t> comms(gpus.size());
    api_.check(api_.CommInitAll(comms.data(), static_cast<int>(gpus.size()), gpus.data()));
    current_ = groups_.emplace(gpus, std::move(comms)).first;
  }

  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override {
    const std::vector<std::int32_t>& gpus = current_->first;
    const auto rank_of = [&](std::int32_t gpu) {
      return static_cast<int>(std::find(gpus.begin(), gpus.end(), gpu) - gpus.begin());
    };
    const cuda::DeviceScope scope(gpus[0]);
    const ncclResult_t status = api_.exchange(sends, receives, [&](const Wire& wire) {
      return Api::Route{current_->second[rank_of(wire.gpu)], rank_of(wire.peer), wire.queue};
    });
    if (status == ncclSuccess) return;
    const std::string cause = api_.describe(status);
    discard_current();
    throw CommunicationError(cause);
  }

 private:
  using Groups = std::map<std::vector<std::int32_t>, std::vector<ncclComm_t>>;

  /// An error is fatal for the communicators, so the next operation makes new ones.
  void discard_current() {
    const auto group = groups_.extract(current_);
    std::vector<std::future<void>> aborts;
    aborts.reserve(group.key().size());
    for (std::size_t i = 0; i < group.key().size(); ++i) {
      aborts.push_back(abort_in_background(group.mapped()[i], group.key()[i]));
    }
    const auto deadline = Clock::now() + kGrace;
    for (const auto& aborted : aborts) aborted.wait_until(deadline);
  }

  const Api& api_ = Api::get();
  Groups groups_;
  Groups::iterator current_;
};

}  // namespace

Link& local_link(const std::vector<std::int32_t>& gpus) {
  static auto* const instance = new LocalLink;  // CUDA may be gone at exit.
  instance->begin(gpus);
  return *instance;
}

}  // namespace shardmesh::nccl
