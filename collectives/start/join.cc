#include "shardmesh/collectives/start/join.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/direct/locality.h"
#include "shardmesh/collectives/library_info.h"
#include "shardmesh/collectives/mpi/mpi_job.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/collectives/start/gpu_choice.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {
namespace {

void check_options(const JobOptions& options) {
  constexpr double kLongestTimeout = 1e8;
  for (const auto& [name, seconds] : {std::pair("timeout", options.timeout),
                                      std::pair("liveness", options.liveness.value_or(1))}) {
    if (seconds > 0 && seconds <= kLongestTimeout) continue;
    fail("initialize: {} is {}; give seconds, above 0 and at most 1e8", name, seconds);
  }
  const std::array ways = {!options.directory.empty(), options.store != nullptr,
                           options.all_gather != nullptr, !options.unique_id.empty(),
                           options.nccl_communicator != nullptr};
  if (std::count(ways.begin(), ways.end(), true) > 1) {
    fail("initialize: give only one of directory, store, all_gather, unique_id and a communicator");
  }
  if (options.mpi_communicator &&
      (options.all_gather || !options.unique_id.empty() || options.nccl_communicator != nullptr))
    fail("initialize: mpi_communicator goes with a directory, a store, or nothing else");
}

/// Jobs are in the order of their names. Hosts and GPUs are filled in after the meeting.
Topology list_clients(const JobOptions& options, const LaunchFacts& launch) {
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

std::shared_ptr<Store> choose_store(const JobOptions& options, const LaunchFacts& launch,
                                    bool has_mpi) {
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

Introduction introduce(const JobOptions& options, const LaunchFacts& launch, bool peer_access,
                       direct::Socket& listener) {
  std::array<char, 256> machine{};
  gethostname(machine.data(), machine.size() - 1);
  Introduction self{.host = !options.host.empty()
                                ? options.host
                                : environment("SHARDMESH_HOST").value_or(machine.data()),
                    .wanted_gpu = options.gpu,
                    .local_rank = launch.local_rank,
                    .nccl_host = environment("NCCL_HOSTID").value_or(machine.data())};
  self.locality = direct::find_locality(options.direct, listener);
  for (const GpuInfo& gpu : list_gpus()) {
    const auto ordinal = static_cast<int>(self.gpus.size());
    self.gpus.push_back({gpu.uuid, peer_access ? gpus_in_reach(ordinal) : 0});
  }
  return self;
}

/// With only NCCL between the processes, each counts as a host, and only its own GPU matters.
Meeting assume_meeting(const JobOptions& options, const LaunchFacts& launch,
                       const Topology& topology) {
  check_gpu(0);
  const int count = gpu_support().num_gpus;
  Meeting meeting;
  for (std::size_t p = 0; p < topology.clients.size(); ++p) {
    meeting.members.push_back({.host = std::to_string(p),
                               .locality = {.obstacle = "only NCCL joins the job's processes"},
                               .gpus = std::vector<Introduction::Gpu>(count),
                               .wanted_gpu = choose_gpu_alone(options.gpu, launch, count),
                               .nccl_host = std::to_string(p)});
  }
  meeting.members[0].nccl_id = options.unique_id;
  return meeting;
}

/// Any call of a store may block for ever, so another thread makes them while this one keeps time.
void meet_through_store(const JobOptions& options, const LaunchFacts& launch,
                        const Introduction& self, Membership& joined) {
  const auto given_up = std::make_shared<std::atomic<bool>>(false);
  std::future<Membership> met = in_background([=, own = self, all = joined.topology]() mutable {
    Membership found;
    found.store = choose_store(options, launch, own.has_mpi);
    found.framework_store = std::dynamic_pointer_cast<FrameworkStore>(found.store);
    own.has_gloo = found.framework_store && found.framework_store->has_gloo();
    found.meeting = meet(*found.store, all, own, options.timeout, *given_up);
    if (found.framework_store) {
      found.store = found.framework_store->after_meeting(found.meeting.session, all.self);
    }
    return found;
  });
  constexpr double kGrace = 2;  // For that thread to say who is missing.
  Stopwatch stopwatch;
  try {
    wait_until([&] {
      if (met.wait_for(std::chrono::milliseconds(20)) == std::future_status::ready) return true;
      if (stopwatch.read() < options.timeout + kGrace) return false;
      fail<Timeout>("initialize: the job's store has not answered for {:g} s; check its host",
                    options.timeout);
    });
  } catch (...) {
    *given_up = true;
    met.wait_for(std::chrono::milliseconds(500));  // It must not disturb the next attempt.
    throw;
  }
  Membership found = met.get();
  joined.meeting = std::move(found.meeting);
  joined.store = std::move(found.store);
  joined.framework_store = std::move(found.framework_store);
}

void add_hosts(const Meeting& meeting, Topology& topology) {
  std::map<std::string, std::int32_t> hosts;
  for (std::size_t p = 0; p < meeting.members.size(); ++p) {
    topology.clients[p].host =
        hosts.try_emplace(meeting.members[p].host, hosts.size()).first->second;
    topology.clients[p].has_gpu = !meeting.members[p].gpus.empty();
  }
}

}  // namespace

Membership join(const JobOptions& given, bool peer_access) {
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
  if (options.mpi_communicator) {
    const mpi::CommunicatorInfo info = mpi::describe_communicator(*options.mpi_communicator);
    if (options.rank.value_or(info.rank) != info.rank ||
        options.size.value_or(info.size) != info.size) {
      fail(
          "initialize: this is rank {} of {} in mpi_communicator, but rank and size say otherwise; "
          "leave them out",
          info.rank, info.size);
    }
    options.rank = info.rank;
    options.size = info.size;
  }
  const LaunchFacts launch = detect_launch(options);
  Membership joined{list_clients(options, launch)};
  if (joined.topology.clients.size() == 1) return joined;
  if (options.gpu) check_gpu(*options.gpu);

  if (!options.unique_id.empty() || options.nccl_communicator != nullptr) {
    joined.meeting = assume_meeting(options, launch, joined.topology);
  } else if (Introduction self = introduce(options, launch, peer_access, joined.listener);
             options.all_gather) {
    if (joined.topology.self == 0 && !self.gpus.empty()) self.nccl_id = nccl::unique_id();
    joined.meeting = meet(options.all_gather, joined.topology, self);
  } else {
    self.has_mpi = launch.under_mpi && mpi_info().usable();
    if (self.has_mpi)
      mpi::start(launch.rank, launch.size, options.timeout, options.mpi_communicator);
    meet_through_store(options, launch, self, joined);
  }
  add_hosts(joined.meeting, joined.topology);
  return joined;
}

}  // namespace shardmesh
