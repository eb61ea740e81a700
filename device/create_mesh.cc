// `create_mesh`, which `cluster.h` declares.

#include <algorithm>
#include <numeric>
#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/cluster.h"
#include "shardmesh/mesh/device_name.h"

namespace shardmesh {
namespace {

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

Mesh create_mesh(const std::vector<MeshAxis>& axes, const MeshOptions& options) {
  const auto session = Session::current();
  const Topology topology = session->topology(false);
  const Client& self = topology.clients[topology.self];
  const std::string job = options.job.empty() ? self.job : options.job;
  const int tasks = topology.size_of(job);
  if (tasks == 0) {
    fail("create_mesh: no job {} has joined; list it in the jobs of initialize", quote(job));
  }
  std::string type = options.device_type.empty() ? "CPU" : options.device_type;
  std::transform(type.begin(), type.end(), type.begin(),
                 [](unsigned char c) { return toupper(c); });
  if (type != "CPU" && type != "GPU" && type != "TPU") {
    fail("create_mesh: unknown device type {}; use 'CPU' or 'GPU'", quote(options.device_type));
  }

  const bool lone = session->links() == nullptr;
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
               (one_job || device.job == job ? tasks : topology.size_of(device.job))) {
      fail("create_mesh: {} is in a process that has not joined; call initialize in every process",
           device.to_string());
    }
  }
  Mesh mesh(std::move(fields));
  session->bind("create_mesh", mesh);
  return mesh;
}

}  // namespace shardmesh
