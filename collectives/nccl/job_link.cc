#include <algorithm>
#include <array>
#include <cstring>
#include <future>
#include <map>
#include <thread>
#include <utility>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/nccl/nccl_api.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/collectives/nccl/roster.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/runtime/cuda/context.h"

namespace shardmesh::nccl {
namespace {

using Group = std::vector<std::int32_t>;

ncclDataType_t type_of(DType dtype) {
  static const std::map<DType, ncclDataType_t> types = {
      {DType::kInt32, ncclInt32},     {DType::kUInt32, ncclUint32},
      {DType::kInt64, ncclInt64},     {DType::kUInt64, ncclUint64},
      {DType::kFloat16, ncclFloat16}, {DType::kBFloat16, ncclBfloat16},
      {DType::kFloat32, ncclFloat32}, {DType::kFloat64, ncclFloat64}};
  return types.at(dtype);
}

ncclRedOp_t op_of(Reduction reduction) {
  constexpr std::array kOps = {ncclSum, ncclAvg, ncclMin, ncclMax, ncclProd};
  return kOps.at(static_cast<std::size_t>(reduction));
}

/// NCCL's own thread may queue the work of a non-blocking communicator, and would take the handle
/// of the per-thread default stream for its own. So such work takes a detour by a stream of ours.
class NamedStream {
 public:
  NamedStream(Queue& given, const QueuePtr& spare) : given_(given), used_(&given) {
    if (given.stream().stream.handle != cudaStreamPerThread) return;
    used_ = spare.get();
    given.mark();
    used_->wait_for(given);
  }

  Queue* queue() const { return used_; }
  void join() const {
    if (used_ == &given_) return;
    used_->mark();
    given_.wait_for(*used_);
  }

 private:
  Queue& given_;
  Queue* used_;
};

/// Its own communicators are non-blocking, so no NCCL call holds the mutex for long, and the
/// watchdog can abort them at any time.
class NcclLink final : public JobLink {
 public:
  NcclLink(std::shared_ptr<Monitor> monitor, int gpu, const Fixed& fixed)
      : monitor_(std::move(monitor)),
        gpu_(gpu),
        borrowed_(fixed.borrowed != nullptr),
        fixed_(fixed.processes) {
    if (borrowed_) comms_[fixed_] = static_cast<ncclComm_t>(fixed.borrowed);
  }

  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;

  ~NcclLink() override {
    if (!monitor_->failed() && !borrowed_) flush();
    abort_and_wait();
  }

  void open(const Group& group, const std::string& id_bytes) {
    ncclUniqueId id;
    if (id_bytes.size() != sizeof(id)) {
      fail("initialize: the id has {} bytes, not {}; pass what unique_id() gave", id_bytes.size(),
           sizeof(id));
    }
    std::memcpy(&id, id_bytes.data(), sizeof(id));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    current_ = group;
    call("NCCL to connect the ranks", [&](const Api& api) {
      ncclComm_t comm = nullptr;
      const ncclResult_t status = api.CommInitRankConfig(
          &comm, static_cast<int>(group.size()), id, rank_of(monitor_->topology().self), &config);
      if (comm != nullptr) comm_ = comms_[group] = comm;
      return status;
    });
  }

  void begin(const Group& wanted, const QueuePtr& queue, const Consult& consult) override {
    const Group& group = fixed_.empty() ? wanted : fixed_;
    if (fixed_.empty()) admit(group, consult);
    const bool per_thread = queue->stream().stream.handle == cudaStreamPerThread;
    spare_ = per_thread ? backend(Memory::gpu(gpu_)).side_queue(queue) : nullptr;
    current_ = group;
    const std::lock_guard lock(mutex_);
    monitor_->check();
    comm_ = comms_.at(group);
    if (queue->capturing()) roster_.keep_for_good(group);
    if (roster_.is_guest(group)) last_queues_[group] = queue;
  }

  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override {
    if (sends.empty() && receives.empty()) return;
    const NamedStream stream(*(sends.empty() ? receives : sends)[0].queue, spare_);
    call("NCCL to queue an exchange", [&](const Api& api) {
      return api.exchange(sends, receives, [&](const Wire& wire) {
        return Api::Route{comm_, rank_of(wire.peer), stream.queue()};
      });
    });
    stream.join();
  }

  void collective(const CollectiveCall& c, const void* input, void* output, Queue* queue) override {
    const NamedStream named(*queue, spare_);
    auto* stream = static_cast<cudaStream_t>(named.queue()->stream().stream.handle);
    const std::int64_t bytes = c.count * size_of(c.dtype);
    call("NCCL to queue a collective", [&](const Api& api) {
      if (c.kind == CollectiveKind::kAllGather) {
        return api.AllGather(input, output, bytes, ncclUint8, comm_, stream);
      }
      if (c.kind == CollectiveKind::kBroadcast) {
        return api.Broadcast(input, output, bytes, ncclUint8, c.root, comm_, stream);
      }
      const auto reduce = c.kind == CollectiveKind::kAllReduce ? api.AllReduce : api.ReduceScatter;
      return reduce(input, output, c.count, type_of(c.dtype), op_of(c.reduction), comm_, stream);
    });
    named.join();
  }

  std::string error() override {
    // A borrowed communicator may block in a call, and the watchdog must not.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return "";
    for (const auto& entry : comms_) {
      const ncclResult_t status = state_of(entry.second);
      // A peer may have closed a guest, or died, without harm while nothing is in flight.
      if (status == ncclSuccess || status == ncclInProgress || roster_.is_guest(entry.first))
        continue;
      if (monitor_->is_engaged_with(entry.first)) return Api::get().describe(status);
    }
    return "";
  }

  void abort() override {
    if (borrowed_) return;
    const std::lock_guard lock(mutex_);
    for (const auto& entry : std::exchange(comms_, {})) {
      aborts_.push_back(abort_in_background(entry.second, gpu_));
    }
  }

  void settle() override {
    if (!std::exchange(in_progress_, false)) return;
    borrowed_ ? await_queued(comm_, Clock::now() + kGrace) : abort_and_wait();
  }

 private:
  static ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t status = Api::get().CommGetAsyncError(comm, &state);
    return status == ncclSuccess ? state : status;
  }

  /// Sees that all of `group` have its communicator. Other processes may be busy with anything.
  void admit(const Group& group, const Consult& consult) {
    const std::optional<Roster::Ballot> ballot = roster_.ballot(group);
    if (!ballot) return;
    const std::string answer = consult({static_cast<char>(*ballot)}, [](const auto& messages) {
      std::vector<Roster::Ballot> ballots;
      for (const std::string& m : messages) ballots.push_back(static_cast<Roster::Ballot>(m.at(0)));
      const Roster::Outcome outcome = Roster::count(ballots);
      return static_cast<char>(outcome) + (outcome == Roster::Outcome::kReuse ? "" : unique_id());
    });
    const auto outcome = static_cast<Roster::Outcome>(answer.at(0));
    std::unique_lock lock(mutex_);
    const std::vector<Group> closing = roster_.follow(group, outcome);
    lock.unlock();
    for (const Group& guest : closing) close(guest);
    if (outcome != Roster::Outcome::kReuse) open(group, answer.substr(1));
  }

  void close(const Group& guest) {
    const QueuePtr last = last_queues_.extract(guest).mapped();
    monitor_->wait("work on its GPU", [&] { return last->idle(); });
    const std::lock_guard lock(mutex_);
    monitor_->check();
    std::erase_if(aborts_, [](const auto& aborted) { return is_ready(aborted); });
    aborts_.push_back(in_background([comm = comms_.extract(guest).mapped(), gpu = gpu_] {
      const cuda::DeviceScope scope(gpu);
      Api::get().CommFinalize(comm);
      await_queued(comm, Clock::now() + kGrace);
      Api::get().CommAbort(comm);
    }));
  }

  int rank_of(std::int32_t process) const {
    // Groups for exchanges are sorted; those for collectives need only this process's own rank.
    const auto found = std::lower_bound(current_.begin(), current_.end(), process);
    const bool hit = found != current_.end() && *found == process;
    return static_cast<int>((hit ? found : std::find(current_.begin(), current_.end(), process)) -
                            current_.begin());
  }

  /// Makes a call on the current communicator, and waits until NCCL has queued its work.
  template <class Call>
  void call(std::string_view what, Call make) {
    const Api& api = Api::get();
    const cuda::DeviceScope scope(gpu_);
    std::optional<ncclResult_t> status;
    monitor_->wait(what, [&] {
      const std::lock_guard lock(mutex_);
      // The job fails before anything is aborted, so past this check the communicator is alive.
      if (monitor_->failed()) return false;
      status = status ? state_of(comm_) : make(api);
      in_progress_ = status == ncclInProgress;
      return !in_progress_;
    });
    if (status != ncclSuccess) monitor_->blame(api.describe(*status));
  }

  /// Lets NCCL's threads send what finished kernels have left in their buffers.
  void flush() {
    if (comms_.empty()) return;
    const auto deadline = Clock::now() + kGrace;
    const cuda::DeviceScope scope(gpu_);
    for (const auto& entry : comms_) Api::get().CommFinalize(entry.second);
    for (const auto& entry : comms_) await_queued(entry.second, deadline);
  }

  /// Cannot be interrupted, since it runs in destructors and while an interrupt is being handled.
  static void await_queued(ncclComm_t comm, Clock::time_point deadline) {
    while (state_of(comm) == ncclInProgress && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  void abort_and_wait() {
    abort();
    const auto deadline = Clock::now() + kGrace;
    for (const auto& aborted : aborts_) aborted.wait_until(deadline);
  }

  std::shared_ptr<Monitor> monitor_;
  int gpu_;
  bool borrowed_;
  Group fixed_;                            // Empty unless one communicator serves every group.
  std::map<Group, QueuePtr> last_queues_;  // Of the guests.
  QueuePtr spare_;
  Group current_;
  ncclComm_t comm_ = nullptr;
  bool in_progress_ = false;  // Whether NCCL's own thread is still making the latest call.

  std::mutex mutex_;
  Roster roster_;
  std::map<Group, ncclComm_t> comms_;
  std::vector<std::future<void>> aborts_;
};

}  // namespace

std::shared_ptr<JobLink> make_link(std::shared_ptr<Monitor> monitor, int gpu, const Fixed& fixed) {
  auto link = std::make_shared<NcclLink>(std::move(monitor), gpu, fixed);
  if (!fixed.processes.empty() && fixed.borrowed == nullptr) link->open(fixed.processes, fixed.id);
  return link;
}

}  // namespace shardmesh::nccl
