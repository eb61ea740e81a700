#include "shardmesh/device/cluster.h"

#include <algorithm>
#include <cstdio>
#include <numeric>

#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/world.h"
#include "shardmesh/mesh/device_name.h"

namespace shardmesh {
namespace {

struct State {
  LongMutex changing;  // Held throughout initialize, shutdown and the setters.
  ShortMutex mutex;
  std::shared_ptr<const World> world = std::make_shared<const World>(
      nullptr, environment_count("SHARDMESH_LOGICAL_GPUS").value_or(0),
      environment_count("SHARDMESH_NCCL_SELF_SEND").value_or(0) != 0);

  static State& get() {
    static auto* const instance = new State;  // Used at exit.
    return *instance;
  }

  void replace(std::shared_ptr<Job> job, int logical_gpus, bool self_send) {
    auto next = std::make_shared<const World>(std::move(job), logical_gpus, self_send);
    const std::lock_guard lock(mutex);
    world.swap(next);
  }
};

Client own_client() {
  const Topology topology = current_topology(false);
  return topology.clients[topology.self];
}

int job_size(const Topology& topology, std::string_view job) {
  return static_cast<int>(std::count_if(topology.clients.begin(), topology.clients.end(),
                                        [&](const Client& client) { return client.job == job; }));
}

/// The device at each position. The names point into `options` and the other arguments.
std::vector<DeviceName> list_devices(std::int64_t size, const MeshOptions& options,
                                     const std::string& job, int tasks, const std::string& type) {
  std::vector<DeviceName> given;
  for (const std::string& device : options.devices) given.push_back(DeviceName::parse(device));
  const auto placed = [](const DeviceName& name) { return name.task.has_value(); };
  if (std::ssize(given) == size && std::all_of(given.begin(), given.end(), placed)) {
    for (DeviceName& name : given) {
      if (name.job.empty()) name.job = job;
    }
    return given;
  }

  std::vector<int> clients = options.clients;
  if (clients.empty()) {
    clients.resize(tasks);
    std::iota(clients.begin(), clients.end(), 0);
  }
  std::vector<bool> used(tasks);
  for (const int client : clients) {
    if (client < 0 || client >= tasks || used[client]) {
      fail(
          "create_mesh: client {} is listed twice or is not among the job's {}; list distinct "
          "ranks",
          client, tasks);
    }
    used[client] = true;
  }
  if (size % std::ssize(clients) != 0) {
    fail(
        "create_mesh: {} clients cannot share {} devices equally; change the sizes, or choose "
        "ranks with clients",
        clients.size(), size);
  }
  const std::int64_t share = size / std::ssize(clients);
  if (!given.empty() && std::ssize(given) != share) {
    fail("create_mesh: {} devices are named, but the axes make {}{}; name one for each position",
         given.size(), share, clients.size() > 1 ? " on each client" : "");
  }
  std::vector<DeviceName> devices;
  for (std::int64_t p = 0; p < size; ++p) {
    const auto i = static_cast<std::int32_t>(p % share);
    devices.push_back({job, 0, clients[p / share],
                       given.empty() ? std::string_view(type) : given[i].type,
                       given.empty() ? i : given[i].index});
  }
  return devices;
}

}  // namespace

std::shared_ptr<const World> World::current() {
  State& state = State::get();
  const std::lock_guard lock(state.mutex);
  return state.world;
}

void initialize(const JobOptions& options) {
  State& state = State::get();
  const std::lock_guard changing(state.changing);
  const auto world = World::current();
  if (world->session()) {
    fail("initialize: the job has already started; {}",
         world->session()->inherited() ? "a forked process cannot leave it, so spawn one instead"
                                       : "call shutdown first");
  }
  state.replace(std::make_shared<Job>(options), world->logical_gpus(), world->self_send());
  // Registered anew each time, so that it runs before the handlers of CUDA and MPI.
  std::atexit([] {
    try {
      if (const auto failure = shutdown()) fmt::print(stderr, "shardmesh: {}\n", *failure);
    } catch (const Error& error) {
      fmt::print(stderr, "shardmesh: {}\n", error.what());
    }
  });
}

std::optional<std::string> shutdown() {
  State& state = State::get();
  const std::lock_guard changing(state.changing);
  const auto world = World::current();
  if (!world->session() || world->session()->inherited()) return std::nullopt;
  std::optional<std::string> failure;
  if (Job* job = world->job()) {
    job->mutex().check_not_held();
    failure = job->monitor().unreported_failure();
    try {
      if (!job->monitor().failed()) world->synchronize();
    } catch (const std::exception& error) {
      failure = error.what();
    }
    job->leave();
  }
  state.replace(nullptr, world->logical_gpus(), world->self_send());
  return failure;
}

bool is_initialized() { return World::current()->session() != nullptr; }
int client_id() { return own_client().task; }
int num_clients() { return job_size(current_topology(false), job_name()); }
std::string job_name() { return own_client().job; }
std::string unique_id() { return nccl::unique_id(); }
int num_gpus() { return World::current()->num_gpus(); }
Topology current_topology(bool with_gpus) { return World::current()->topology(with_gpus); }

void set_logical_gpus(int count) {
  if (count < 0 || count > limits::kDevices) {
    fail("set_logical_gpus: the count is {}; give 0 to {}", count, limits::kDevices);
  }
  const std::lock_guard changing(State::get().changing);
  const auto world = World::current();
  State::get().replace(world->session(), count, world->self_send());
}

void set_nccl_self_send(bool enabled) {
  const std::lock_guard changing(State::get().changing);
  const auto world = World::current();
  State::get().replace(world->session(), world->logical_gpus(), enabled);
}

Mesh create_mesh(const std::vector<MeshAxis>& axes, const MeshOptions& options) {
  const auto world = World::current();
  const Topology topology = world->topology(false);
  const Client& self = topology.clients[topology.self];
  const std::string job = options.job.empty() ? self.job : options.job;
  const int tasks = job_size(topology, job);
  if (tasks == 0) {
    fail("create_mesh: no job {} has joined; list it in the jobs of initialize", quote(job));
  }
  std::string type = options.device_type.empty() ? "CPU" : options.device_type;
  std::transform(type.begin(), type.end(), type.begin(),
                 [](unsigned char c) { return toupper(c); });
  if (type != "CPU" && type != "GPU" && type != "TPU") {
    fail("create_mesh: unknown device type {}; use 'CPU' or 'GPU'", quote(options.device_type));
  }

  const bool lone = world->job() == nullptr;
  const bool one_job = tasks == std::ssize(topology.clients);
  MeshFields fields{.name = options.name, .axes = axes};
  for (const DeviceName& device :
       list_devices(Mesh::checked_size(axes), options, job, tasks, type)) {
    if (!options.device_type.empty() && !device.has_type(type)) {
      fail("create_mesh: device_type is {}, but devices has {}; give one or the other", type,
           device.to_string());
    }
    const auto id = std::ssize(fields.global_device_ids);
    fields.global_device_ids.push_back(id);
    if (!lone) fields.global_devices.push_back(device.to_string());
    if (device.task == self.task && (one_job || device.job == self.job)) {
      fields.local_device_ids.push_back(id);
      fields.local_devices.push_back(device.to_string());
    } else if (device.task >=
               (one_job || device.job == job ? tasks : job_size(topology, device.job))) {
      fail("create_mesh: {} is in a process that has not joined; call initialize in every process",
           device.to_string());
    }
  }
  Mesh mesh(std::move(fields));
  world->bind("create_mesh", mesh);
  return mesh;
}

}  // namespace shardmesh
