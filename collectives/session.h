#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "shardmesh/collectives/job_options.h"
#include "shardmesh/core/fork.h"
#include "shardmesh/plan/placement.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {

class Communicator;
class Links;

/// A mesh bound to the devices of a Session.
struct BoundMesh {
  Placement placement;
  Placement own;                        ///< With only this process's positions present.
  std::vector<std::int64_t> positions;  ///< Of this process's components, in order.
};

/// How this process uses its GPUs. They carry over from one session to the next.
struct GpuSettings {
  int logical_gpus = 0;
  bool self_send = false;
  bool peer_access = false;
  /// Goes up with each change, after which earlier plans no longer hold.
  std::uint32_t version = 0;
};

/// This process's membership of a job, or of several that have joined: its place, its devices, its
/// links and its communicators. A process that has not joined is a session of one. What is planned
/// in a session keeps it alive, but can no longer communicate once it has ended. Threads may share
/// it.
class Session {
 public:
  static std::shared_ptr<const Session> current();
  /// These three are `initialize`, `shutdown` and the setters of `cluster.h`.
  static void start(const JobOptions& options);
  static std::optional<std::string> end();
  static void change_settings(const std::function<void(GpuSettings&)>& change);

  /// With `options` it joins the other processes, and returns when all have arrived.
  Session(const GpuSettings& settings, const JobOptions* options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  bool was_started() const { return started_; }
  GpuSettings settings() const;
  std::int32_t self() const { return topology_.self; }
  const std::vector<Client>& clients() const { return topology_.clients; }
  /// "rank 2", or "rank 2 of job 'trainer'".
  std::string name(std::int32_t process) const;
  /// What device names mean. It looks for GPUs only `with_gpus`.
  Topology topology(bool with_gpus) const;

  /// Null unless there are several processes.
  Links* links() const { return links_.get(); }
  /// In this thread's channel, for two or more ascending `members`, this process among them.
  Communicator& communicator(const std::vector<std::int32_t>& members) const;

  int num_gpus() const;
  /// Checks that the mesh's local devices exist.
  std::shared_ptr<const BoundMesh> bind(std::string_view operation, const Mesh& mesh) const;
  /// The processes that hold a device of any of the meshes, ascending. All must have joined.
  std::vector<std::int32_t> processes_of(std::string_view operation,
                                         const std::vector<Mesh>& meshes) const;
  /// For a rank of this process.
  Memory memory_of(const Rank& rank) const;
  /// The number of a device of this process that has `memory`.
  std::int32_t device_in(std::string_view operation, Memory memory) const;

  /// Waits for a GPU's work; in a job, with the deadline.
  void wait(Marker& marker) const;
  /// Waits until the peers have been seen to agree with this channel's calls so far.
  void await_agreement() const;
  /// Both, for all the work that the library has queued.
  void finish_work() const;
  /// That, and then throws any failure that this channel's calls have met since they returned.
  void synchronize() const;

 private:
  bool started_;
  std::uint32_t fork_count_ = fork_count();
  Topology topology_;
  std::unique_ptr<Links> links_;

  mutable ShortMutex mutex_;
  mutable GpuSettings settings_;
  mutable std::unordered_map<Mesh, std::shared_ptr<const BoundMesh>> meshes_;
  mutable std::int64_t bound_positions_ = 0;
};

}  // namespace shardmesh
