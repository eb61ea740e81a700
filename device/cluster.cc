#include "shardmesh/device/cluster.h"

#include "shardmesh/collectives/links.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"

namespace shardmesh {
namespace {

Client own_client() {
  const auto session = Session::current();
  return session->clients()[session->self()];
}

}  // namespace

void initialize(const JobOptions& options) { Session::start(options); }
std::optional<std::string> shutdown() { return Session::end(); }
bool is_initialized() { return Session::current()->was_started(); }
int client_id() { return own_client().task; }
int num_clients() { return current_topology(false).size_of(job_name()); }
std::string job_name() { return own_client().job; }
std::string unique_id() { return nccl::unique_id(); }
int num_gpus() { return Session::current()->num_gpus(); }
Topology current_topology(bool with_gpus) { return Session::current()->topology(with_gpus); }

std::vector<PeerLinks> links() {
  const auto session = Session::current();
  std::vector<PeerLinks> all;
  for (std::int32_t peer = 0; peer < std::ssize(session->clients()); ++peer) {
    if (peer == session->self()) continue;
    const LinkChoice cpu = session->links()->explain_host_link(peer);
    const LinkChoice gpu = session->links()->map().explain_gpu_link(session->self(), peer);
    const Client& client = session->clients()[peer];
    all.push_back({client.job, client.task, std::string(name(cpu.kind)), cpu.reason,
                   std::string(name(gpu.kind)), gpu.reason});
  }
  return all;
}

void set_logical_gpus(int count) {
  if (count < 0 || count > limits::kDevices) {
    fail("set_logical_gpus: the count is {}; give 0 to {}", count, limits::kDevices);
  }
  Session::change_settings([&](GpuSettings& settings) { settings.logical_gpus = count; });
}

void set_nccl_self_send(bool enabled) {
  Session::change_settings([&](GpuSettings& settings) { settings.self_send = enabled; });
}

void set_peer_access(bool enabled) {
  Session::change_settings([&](GpuSettings& settings) {
    if (enabled != settings.peer_access && Session::current()->links() != nullptr) {
      fail("set_peer_access: the job has already chosen its links; call this before initialize");
    }
    settings.peer_access = enabled;
  });
}

}  // namespace shardmesh
