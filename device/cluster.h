#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/collectives/channel.h"
#include "shardmesh/collectives/job_options.h"
#include "shardmesh/mesh/mesh.h"
#include "shardmesh/plan/placement.h"

#pragma GCC visibility push(default)
/// The processes and devices that meshes refer to. These are process-wide, and any thread may call
/// them.
namespace shardmesh {

/// Joins the other processes of the job; returns when all have arrived. Without it, or with no
/// launcher, this process is a job of one. Throws InvalidArgument, Unavailable or Timeout.
void initialize(const JobOptions& options = {});
/// Waits for this process's work, tells the peers, and leaves the job. It does not wait for them to
/// leave, never finalises MPI, and also runs at exit. Returns a failure that no call has thrown.
std::optional<std::string> shutdown();
bool is_initialized();

/// This process's rank in its own job, and that job's size and name.
int client_id();
int num_clients();
std::string job_name();

/// How this process reaches another, and why.
struct PeerLinks {
  std::string job;
  int rank;
  /// "in_place", "shared_memory", "mpi", "gloo", "store" or "none".
  std::string cpu;
  std::string cpu_reason;
  /// "cuda_ipc", "nccl" or "none"; or a link for CPUs, if the data must go by the host.
  std::string gpu;
  std::string gpu_reason;
};
/// One for each other process, of joined jobs too.
std::vector<PeerLinks> links();

/// For `JobOptions::unique_id`. The process that calls this must be one of those that join.
std::string unique_id();

/// Gives this process `count` GPUs; logical GPU i is on physical i mod the number that it uses.
/// 0 goes back to the physical ones. The default is SHARDMESH_LOGICAL_GPUS.
void set_logical_gpus(int count);
/// The GPUs that a mesh can use in this process; 0 if there is none.
int num_gpus();
/// Makes a lone process pass data between its logical GPUs through NCCL, as it does between
/// physical ones. It is for testing. The default is SHARDMESH_NCCL_SELF_SEND.
void set_nccl_self_send(bool enabled);
/// Has different GPUs of one host use each other's memory directly where they can, in place of
/// NCCL. In a job, every process calls it before `initialize`. The default is
/// SHARDMESH_PEER_ACCESS.
void set_peer_access(bool enabled);

struct MeshOptions {
  /// "CPU" by default, or else the type of `devices`.
  std::string device_type;
  /// By position. In a job, either full names with their tasks, or the devices of each client.
  std::vector<std::string> devices;
  /// The ranks that share the mesh equally, in order. The default is all of the job's.
  std::vector<int> clients;
  /// Another job that has joined, whose mesh this is.
  std::string job;
  std::string name;
};

/// A mesh on devices that exist. Throws InvalidArgument, or Unavailable for a missing GPU.
Mesh create_mesh(const std::vector<MeshAxis>& axes, const MeshOptions& options = {});

/// What device names mean now, for planning. It looks for GPUs only `with_gpus`.
Topology current_topology(bool with_gpus);

}  // namespace shardmesh
#pragma GCC visibility pop
