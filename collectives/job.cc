#include "shardmesh/collectives/job.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "shardmesh/collectives/health/watchdog.h"
#include "shardmesh/collectives/library_info.h"
#include "shardmesh/collectives/mpi/mpi_job.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/collectives/start/handshake.h"
#include "shardmesh/collectives/start/launcher.h"
#include "shardmesh/collectives/store/store_transport.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {
namespace {

bool needs_no_store(const JobOptions& options) {
  return options.all_gather || !options.unique_id.empty() || options.nccl_communicator != nullptr;
}

void check_options(const JobOptions& options) {
  constexpr double kLongestTimeout = 1e8;
  if (!(options.timeout > 0 && options.timeout <= kLongestTimeout)) {
    fail("initialize: timeout is {}; give seconds, above 0 and at most 1e8", options.timeout);
  }
  const std::array ways = {!options.directory.empty(), options.store != nullptr,
                           options.all_gather != nullptr, !options.unique_id.empty(),
                           options.nccl_communicator != nullptr};
  if (std::count(ways.begin(), ways.end(), true) > 1) {
    fail("initialize: give only one of directory, store, all_gather, unique_id and a communicator");
  }
}

/// Jobs are in the order of their names. Hosts and GPUs are filled in after the meeting.
Topology list_clients(const JobOptions& options, const Launch& launch) {
  const std::string name = !options.job.empty() ? options.job
                           : launch.size > 1    ? "worker"
                                                : "localhost";
  std::map<std::string, int> jobs = options.jobs;
  if (jobs.empty()) jobs[name] = launch.size;
  if (const auto own = jobs.find(name); own == jobs.end() || own->second != launch.size) {
    fail(
        "initialize: this is job {} with {} ranks, which jobs does not list; give job, and every "
        "job's size in jobs",
        quote(name), launch.size);
  }
  Topology topology{.clients = {}};
  for (const auto& job : jobs) {
    if (!DeviceName::try_parse("/job:" + job.first + "/device:CPU:0") || job.second < 1 ||
        job.second > limits::kDevices - std::ssize(topology.clients)) {
      fail(
          "initialize: job {} of size {} is not valid; a name is a letter, then letters, digits "
          "or '_', and a size is 1 or more",
          quote(job.first), job.second);
    }
    if (job.first == name) topology.self = static_cast<int>(topology.clients.size()) + launch.rank;
    for (int task = 0; task < job.second; ++task) topology.clients.push_back({job.first, task});
  }
  return topology;
}

std::string host_name(const JobOptions& options) {
  if (!options.host.empty()) return options.host;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return environment("SHARDMESH_HOST").value_or(name.data());
}

std::shared_ptr<Store> choose_store(const JobOptions& options, const Launch& launch, bool has_mpi) {
  if (options.store) return options.store;
  if (!launch.directory.empty()) return make_directory_store(launch.directory);
  if (options.jobs.size() > 1) {
    fail("initialize: jobs launched apart need somewhere to meet; give a directory or a unique_id");
  }
  if (has_mpi) return mpi::store();
  if (launch.under_torch && options.launcher_store) return options.launcher_store();
  if (!launch.slurm_directory.empty()) return make_directory_store(launch.slurm_directory);
  if (launch.under_mpi) fail<Unavailable>("initialize: {}", mpi_info().problem);
  fail(
      "initialize: this is rank {} of {}, but the ranks have nowhere to meet; give a shared "
      "directory (or set SHARDMESH_DIRECTORY), or launch with torchrun, Open MPI's mpirun or srun",
      launch.rank, launch.size);
}

/// With only NCCL between the processes, each counts as a host.
Meeting assume_meeting(const Topology& topology) {
  Meeting meeting;
  for (std::size_t p = 0; p < topology.clients.size(); ++p) {
    meeting.members.push_back({.host = std::to_string(p), .has_gpu = true});
  }
  return meeting;
}

void add_hosts(const Meeting& meeting, Topology& topology) {
  std::map<std::string, std::int32_t> hosts;
  for (std::size_t p = 0; p < meeting.members.size(); ++p) {
    topology.clients[p].host =
        hosts.try_emplace(meeting.members[p].host, hosts.size()).first->second;
    topology.clients[p].has_gpu = meeting.members[p].has_gpu;
  }
}

int choose_gpu(const JobOptions& options, const Launch& launch, const Topology& topology) {
  const int count = gpu_support().num_gpus;
  if (options.gpu) {
    backend(Memory::gpu(*options.gpu));  // Says what is wrong with it.
    return *options.gpu;
  }
  const auto self = topology.clients.begin() + topology.self;
  const auto before = static_cast<int>(std::count_if(
      topology.clients.begin(), self, [&](const Client& c) { return c.host == self->host; }));
  // A launcher numbers only its own job's processes.
  const int on_host = options.jobs.size() > 1 ? before : launch.local_rank.value_or(before);
  return on_host % std::max(count, 1);
}

}  // namespace

Job::Job(const JobOptions& given) {
  check_options(given);
  JobOptions options = given;
  if (options.nccl_communicator != nullptr) {
    const nccl::CommunicatorInfo info = nccl::describe_communicator(options.nccl_communicator);
    options.gpu = info.gpu;
    if (options.jobs.empty()) {
      options.rank = info.rank;
      options.size = info.size;
    }
  }
  const Launch launch = detect_launch(options);
  Topology topology = list_clients(options, launch);
  if (topology.clients.size() == 1) {
    monitor_ = std::make_shared<Monitor>(topology, options.timeout, false);
    return;
  }

  Introduction self{host_name(options), gpu_support().num_gpus > 0};
  std::shared_ptr<Store> store;
  Meeting meeting;
  if (!needs_no_store(options)) {
    self.has_mpi = launch.under_mpi && mpi_info().usable();
    if (self.has_mpi) mpi::start(launch.rank, launch.size, options.timeout);
    store = choose_store(options, launch, self.has_mpi);
    meeting = meet(*store, topology, self, options.timeout);
  } else if (options.all_gather) {
    if (topology.self == 0 && self.has_gpu) self.nccl_id = nccl::unique_id();
    meeting = meet(options.all_gather, topology, self);
    options.unique_id = meeting.members[0].nccl_id;
  } else {
    backend(Memory::gpu(0));  // Says what is missing.
    meeting = assume_meeting(topology);
  }
  add_hosts(meeting, topology);
  gpu_ = choose_gpu(options, launch, topology);
  monitor_ = std::make_shared<Monitor>(topology, options.timeout, store != nullptr);

  Watchdog::Hooks hooks{[] { return std::string(); }, nullptr};
  if (self.has_gpu &&
      (store || !options.unique_id.empty() || options.nccl_communicator != nullptr)) {
    nccl_ = nccl::make_transport(monitor_, gpu_, {options.unique_id, options.nccl_communicator});
    hooks = {[nccl = nccl_] { return nccl->error(); }, [nccl = nccl_] { nccl->abort(); }};
  }
  watchdog_ = std::make_unique<Watchdog>(monitor_, store, meeting.session, std::move(hooks));

  const auto first = meeting.members.begin() + topology.self - launch.rank;
  in_mpi_world_.resize(topology.clients.size());
  if (std::all_of(first, first + launch.size, [](const auto& member) { return member.has_mpi; })) {
    std::fill_n(in_mpi_world_.begin() + topology.self - launch.rank, launch.size, true);
    mpi_ = mpi::make_transport(monitor_, topology.self - launch.rank);
  }
  // MPI's store keeps a copy of each value on every rank, so it carries no data.
  if (store && (!self.has_mpi || store != mpi::store())) {
    through_store_ = make_store_transport(monitor_, store, meeting.session);
  }
}

Job::~Job() = default;

void Job::check_usable() const {
  if (inherited()) {
    fail(
        "a process forked from {} is not one of the job's ranks, so it cannot communicate; make "
        "the call in the parent",
        rank_name(topology(), topology().self));
  }
  monitor_->check();
}

Transport& Job::host_transport(const std::vector<std::int32_t>& members) const {
  check_usable();
  if (mpi_ && in_mpi_world_[members.front()] && in_mpi_world_[members.back()]) return *mpi_;
  if (through_store_) return *through_store_;
  fail<Unavailable>(
      "this job was started with only NCCL between its processes, so CPU meshes "
      "cannot span them; use GPU meshes, or start with mpirun, a directory or a store");
}

Transport& Job::gpu_transport() const {
  check_usable();
  if (!nccl_) {
    fail<Unavailable>("NCCL does not join this job's processes: {}",
                      gpu_support().num_gpus == 0 ? gpu_support().problem : "rank 0 has no GPU");
  }
  return *nccl_;
}

void Job::settle_gpu_transport() const { nccl_->settle(); }

void Job::leave() {
  // Another thread may be in an operation; the failure ends it.
  std::unique_lock lock(mutex_, std::try_to_lock);
  const Failure left{Failure::Kind::kOther,
                     fmt::format("{} has shut down", rank_name(topology(), topology().self))};
  if (!lock) {
    monitor_->fail(left);
    lock.lock();
  }
  watchdog_.reset();
  nccl_.reset();
  mpi_.reset();
  through_store_.reset();
  monitor_->fail(left);
}

}  // namespace shardmesh
