#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "shardmesh/collectives/link.h"
#include "shardmesh/collectives/start/introduction.h"

namespace shardmesh {

struct LinkChoice {
  LinkKind kind;
  std::string reason;
};

/// How the ranks of one operation reach each other. All its processes work out the same.
struct Arrangement {
  enum class Nccl : std::uint8_t { kUnused, kBetweenGpus, kForAll };

  /// Each GPU rank that shares a pool, and the rank that stands for the pool.
  std::map<Rank, Rank> pools;
  /// The processes in this one's pool, and for each the one that launches on its GPU.
  std::map<std::int32_t, std::int32_t> crew;

  Nccl nccl = Nccl::kUnused;
  std::vector<std::int32_t> nccl_group;  ///< No two are on one GPU.
  /// Whether data may pass through shared memory, and over the host links between hosts.
  bool uses_near = false;
  bool uses_far = false;
  std::size_t num_neighbours = 0;  ///< Of this process, among the operation's.
  /// Whether NCCL or MPI joins all the ranks, and no direct link would serve some better.
  bool has_collectives = false;

  /// For two ranks of different processes.
  bool goes_by_nccl(const Rank& a, const Rank& b) const {
    return nccl == Nccl::kForAll ||
           (nccl == Nccl::kBetweenGpus && a.kind == DeviceKind::kGpu && b.kind == DeviceKind::kGpu);
  }
};

/// Chooses the link between any two processes from what they said at start-up. It does no I/O, and
/// gives the same answers in every process. Threads may share it.
///
/// *Neighbours* are processes that can share host memory.
class LinkMap {
 public:
  /// The most processes in one pool.
  static constexpr std::size_t kLargestCrew = 64;

  LinkMap() = default;
  /// Without a store, one NCCL communicator is made at start-up, and no other later.
  LinkMap(const Topology& topology, std::vector<Introduction> members, bool has_store);

  const Introduction& member(std::int32_t process) const { return members_[process]; }
  int gpu(std::int32_t process) const { return gpus_[process]; }
  bool are_neighbours(std::int32_t a, std::int32_t b) const {
    return classes_[a].neighbourhood == classes_[b].neighbourhood;
  }
  /// Without the process itself; ascending.
  std::vector<std::int32_t> neighbours_of(std::int32_t process) const;
  /// Whether an operation may put their GPUs in one pool.
  bool may_pool(std::int32_t a, std::int32_t b) const;
  /// The ranks of that one communicator: the first process on each GPU. Empty with a store.
  const std::vector<std::int32_t>& nccl_world() const { return nccl_world_; }
  /// Whether one NCCL communicator can have all these processes, which are ascending.
  bool nccl_can_join(std::span<const std::int32_t> processes) const;
  /// Whether every two of them have a host link.
  bool hosts_can_join(std::span<const std::int32_t> processes) const;
  /// Whether some two of them have no better one than the store.
  bool needs_store(std::span<const std::int32_t> processes) const;
  /// Whether MPI joins the process to the rest of its own job.
  bool has_mpi(std::int32_t process) const { return classes_[process].mpi_world >= 0; }

  LinkKind host_link(std::int32_t a, std::int32_t b) const;
  LinkChoice explain_host_link(std::int32_t a, std::int32_t b) const;
  LinkChoice explain_gpu_link(std::int32_t a, std::int32_t b) const;

  /// `ranks` are ascending. Pools pay only where some tensor goes `from_gpu_to_gpu`. Throws
  /// Unavailable if no link joins them.
  Arrangement arrange(std::span<const Rank> ranks, bool from_gpu_to_gpu, std::int32_t self) const;

 private:
  /// Each is the first process that has the same; -1 for the last two without a GPU.
  struct Classes {
    std::int32_t neighbourhood;
    std::int32_t mpi_world;  // Or -1 outside MPI.
    std::int32_t nccl_gpu;   // A GPU as NCCL sees it.
    std::int32_t shared_gpu;
  };

  bool has_gpu(std::int32_t process) const { return !members_[process].gpus.empty(); }
  const std::string& uuid(std::int32_t p) const { return members_[p].gpus[gpus_[p]].uuid; }
  bool reaches(std::int32_t from, std::int32_t to) const;
  std::string why_apart(std::int32_t a, std::int32_t b) const;
  void form_pools(std::span<const Rank> ranks, std::int32_t self, Arrangement& arrangement) const;

  std::vector<Introduction> members_;
  std::vector<int> gpus_;
  std::vector<Classes> classes_;
  std::vector<std::int32_t> nccl_world_;
  bool has_store_ = false;
  bool has_gloo_ = false;
};

}  // namespace shardmesh
