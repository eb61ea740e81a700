#include <algorithm>
#include <array>
#include <cstring>
#include <future>
#include <map>
#include <thread>
#include <utility>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/nccl/nccl_api.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/collectives/nccl/roster.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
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
/// watchdog can abort them at any time. An abort that waits for the GPU holds up other threads'
/// CUDA calls, so only NCCL may call CUDA under the mutex.
class NcclLink final : public JobLink {
 public:
  NcclLink(Standing& starting, int gpu, const Fixed& fixed)
      : standing_(&starting),
        gpu_(gpu),
        borrowed_(fixed.borrowed != nullptr),
        fixed_(fixed.processes),
        current_(fixed_) {
    if (borrowed_) comms_[key_] = {static_cast<ncclComm_t>(fixed.borrowed)};
  }

  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;

  ~NcclLink() override {
    if (!borrowed_) flush();
    abort_all();
  }

  void abort_all() {
    abort_if([](const Comm&) { return true; });
    await_aborts();
  }

  /// Makes the current communicator.
  void open(const std::string& id_bytes) {
    ncclUniqueId id;
    if (id_bytes.size() != sizeof(id)) {
      fail("initialize: the id has {} bytes, not {}; pass what unique_id() gave", id_bytes.size(),
           sizeof(id));
    }
    std::memcpy(&id, id_bytes.data(), sizeof(id));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    call("NCCL to connect the ranks", [&](const Api& api) {
      ncclComm_t comm = nullptr;
      const ncclResult_t status = api.CommInitRankConfig(&comm, static_cast<int>(current_.size()),
                                                         id, rank_of(standing_->self()), &config);
      comm_ = comm;
      if (comm != nullptr) comms_[key_] = {comm, fixed_.empty() ? standing_ : nullptr};
      return status;
    });
  }

  void begin(Standing& standing, const Group& group, const QueuePtr& queue,
             const Consult& consult) override {
    standing_ = &standing;
    if (fixed_.empty()) {
      current_ = group;
      key_ = Hasher().add(standing.id()).add_all(group).value();
      admit(consult);
    }
    const bool per_thread = queue->stream().stream.handle == cudaStreamPerThread;
    spare_ = per_thread ? backend(Memory::gpu(gpu_)).side_queue(queue) : nullptr;
    const std::lock_guard lock(mutex_);
    standing.check();
    Comm& comm = comms_.at(key_);
    comm_ = comm.handle;
    if (queue->capturing()) return roster_.keep_for_good(key_);
    comm.last_queue = queue;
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

  std::string error(const Standing& standing) override {
    // A borrowed communicator may block in a call, and the watchdog must not.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return "";
    for (const auto& [key, comm] : comms_) {
      // A peer may have closed a guest without harm while nothing is in flight.
      if (!comm.serves(standing) || roster_.is_guest(key)) continue;
      const ncclResult_t status = state_of(comm.handle);
      if (status != ncclSuccess && status != ncclInProgress) return Api::get().describe(status);
    }
    return "";
  }

  void abort(const Standing& standing) override {
    // The one that serves all goes only when all have failed.
    if (!fixed_.empty() && !standing.monitor().is_closed()) return;
    abort_if([&](const Comm& comm) { return comm.serves(standing); });
  }

  void settle(const Standing& standing) override {
    if (!std::exchange(in_progress_, false)) return;
    if (borrowed_) return await_queued(comm_, Clock::now() + kGrace);
    abort(standing);
    await_aborts();
  }

 private:
  struct Comm {
    ncclComm_t handle;
    const Standing* owner = nullptr;  // Null if it serves all.
    QueuePtr last_queue;              // The backend has it too, so dropping it calls no CUDA.

    bool serves(const Standing& standing) const { return owner == nullptr || owner == &standing; }
  };

  static ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t status = Api::get().CommGetAsyncError(comm, &state);
    return status == ncclSuccess ? state : status;
  }

  /// Sees that all of `group` have its communicator. Other processes may be busy with anything.
  void admit(const Consult& consult) {
    std::unique_lock lock(mutex_);
    standing_->check();  // Or the roster may have forgotten what the peers still have.
    const std::optional<Roster::Ballot> ballot = roster_.ballot(key_);
    lock.unlock();
    if (!ballot) return;
    const std::string answer = consult({static_cast<char>(*ballot)}, [](const auto& messages) {
      std::vector<Roster::Ballot> ballots;
      for (const std::string& m : messages) ballots.push_back(static_cast<Roster::Ballot>(m.at(0)));
      const Roster::Outcome outcome = Roster::count(ballots);
      return static_cast<char>(outcome) + (outcome == Roster::Outcome::kReuse ? "" : unique_id());
    });
    const auto outcome = static_cast<Roster::Outcome>(answer.at(0));
    lock.lock();
    const std::vector<Roster::Group> closing = roster_.follow(key_, outcome);
    lock.unlock();
    for (const Roster::Group guest : closing) close(guest);
    if (outcome != Roster::Outcome::kReuse) open(answer.substr(1));
  }

  void close(Roster::Group guest) {
    const auto last_queue = [&] {
      const std::lock_guard lock(mutex_);
      return comms_.contains(guest) ? comms_.at(guest).last_queue : nullptr;
    };
    standing_->wait("work on its GPU", [&] {
      if (const QueuePtr last = last_queue(); last && !last->idle()) return false;
      const std::lock_guard lock(mutex_);
      const auto found = comms_.find(guest);  // Unless its owner has failed meanwhile.
      if (found == comms_.end()) return true;
      std::erase_if(aborts_, [](const auto& aborted) { return is_ready(aborted); });
      const auto finalize = [](ncclComm_t comm) {
        Api::get().CommFinalize(comm);
        await_queued(comm, Clock::now() + kGrace);
      };
      aborts_.push_back(abort_in_background(comms_.extract(found).mapped().handle, gpu_, finalize));
      return true;
    });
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
    standing_->wait(what, [&] {
      const std::lock_guard lock(mutex_);
      // A standing fails before anything is aborted, so past this check the communicator is alive.
      if (standing_->failed()) return false;
      status = status ? state_of(comm_) : make(api);
      in_progress_ = status == ncclInProgress;
      return !in_progress_;
    });
    if (status != ncclSuccess) standing_->blame(api.describe(*status));
  }

  /// Lets NCCL's threads send what finished kernels have left in their buffers.
  void flush() {
    if (comms_.empty()) return;
    const auto deadline = Clock::now() + kGrace;
    const cuda::DeviceScope scope(gpu_);
    for (const auto& entry : comms_) Api::get().CommFinalize(entry.second.handle);
    for (const auto& entry : comms_) await_queued(entry.second.handle, deadline);
  }

  /// Cannot be interrupted, since it runs in destructors and while an interrupt is being handled.
  static void await_queued(ncclComm_t comm, Clock::time_point deadline) {
    while (state_of(comm) == ncclInProgress && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  template <class Test>
  void abort_if(Test test) {
    if (borrowed_) return;
    const std::lock_guard lock(mutex_);
    std::erase_if(comms_, [&](const auto& entry) {
      if (!test(entry.second)) return false;
      roster_.forget(entry.first);
      aborts_.push_back(abort_in_background(entry.second.handle, gpu_));
      return true;
    });
  }

  void await_aborts() {
    std::unique_lock lock(mutex_);
    const std::vector<std::future<void>> aborts = std::exchange(aborts_, {});
    lock.unlock();
    const auto deadline = Clock::now() + kGrace;
    for (const auto& aborted : aborts) aborted.wait_until(deadline);
  }

  Standing* standing_;  // Of the current call.
  int gpu_;
  bool borrowed_;
  Group fixed_;  // Empty unless one communicator serves every group.
  QueuePtr spare_;
  Group current_;
  Roster::Group key_ = 0;
  ncclComm_t comm_ = nullptr;
  bool in_progress_ = false;  // Whether NCCL's own thread is still making the latest call.

  std::mutex mutex_;
  Roster roster_;
  std::map<Roster::Group, Comm> comms_;
  std::vector<std::future<void>> aborts_;
};

}  // namespace

std::shared_ptr<JobLink> make_link(Standing& starting, int gpu, const Fixed& fixed) {
  auto link = std::make_shared<NcclLink>(starting, gpu, fixed);
  try {
    if (!fixed.processes.empty() && fixed.borrowed == nullptr) link->open(fixed.id);
  } catch (...) {
    link->abort_all();
    throw;
  }
  return link;
}

}  // namespace shardmesh::nccl
