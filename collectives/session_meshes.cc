// The members of Session that say what a mesh's devices are.

#include <set>
#include <unordered_set>

#include "shardmesh/collectives/links.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {

Topology Session::topology(bool with_gpus) const {
  Topology topology = topology_;
  if (links_) {
    topology.gpu_ranks = 1;
  } else if (const GpuSettings gpus = settings();
             with_gpus && !gpus.self_send && gpus.logical_gpus > 0) {
    topology.gpu_ranks = gpu_support().num_gpus;
  }
  return topology;
}

int Session::num_gpus() const {
  if (gpu_support().num_gpus == 0) return 0;
  const int logical = settings().logical_gpus;
  return logical > 0 ? logical : links_ ? 1 : gpu_support().num_gpus;
}

std::shared_ptr<const BoundMesh> Session::bind(std::string_view operation, const Mesh& mesh) const {
  std::uint32_t version = 0;
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = meshes_.find(mesh); found != meshes_.end()) return found->second;
    version = settings_.version;
  }
  const DeviceName type{.type = mesh.device_type()};
  const bool gpu = type.has_type("GPU");
  if (!gpu && !type.has_type("CPU") && !type.type.empty()) {
    fail<Unavailable>(
        "{}: there is no {} back end, so nothing can run on mesh {}; use a CPU or "
        "GPU mesh",
        operation, type.type, mesh.summary());
  }
  const Placement placement = Placement::bind(mesh, topology(gpu));
  BoundMesh bound{placement, placement.only_process(self()), mesh.local_positions()};
  std::erase_if(bound.positions, [&](std::int64_t p) { return !bound.own[p].present(); });
  for (const std::int64_t position : bound.positions) {
    if (!gpu || placement[position].index < num_gpus()) continue;
    // A lone array may be on a GPU that no logical one maps to.
    if (mesh.is_single_device() && !links_ && placement[0].index < gpu_support().num_gpus) continue;
    if (num_gpus() == 0) {
      fail<Unavailable>("{}: mesh {} needs a GPU, but {}", operation, mesh.summary(),
                        gpu_support().problem);
    }
    fail(
        "{}: mesh {} uses GPU:{}, but this process has {}; use fewer, or let logical GPUs share "
        "them with set_logical_gpus or SHARDMESH_LOGICAL_GPUS",
        operation, mesh.summary(), placement[position].index, num_gpus());
  }

  // Binding again is cheap, so a full cache is simply emptied.
  constexpr std::int64_t kEntryCost = 256;
  const std::lock_guard lock(mutex_);
  if (version != settings_.version) return std::make_shared<const BoundMesh>(std::move(bound));
  if (bound_positions_ > 2 * limits::kDevices) {
    meshes_.clear();
    bound_positions_ = 0;
  }
  bound_positions_ += placement.size() + kEntryCost;
  return meshes_[mesh] = std::make_shared<const BoundMesh>(std::move(bound));
}

std::vector<std::int32_t> Session::processes_of(std::string_view operation,
                                                const std::vector<Mesh>& meshes) const {
  std::set<std::int32_t> processes;
  std::unordered_set<Mesh> seen;
  for (const Mesh& mesh : meshes) {
    if (!seen.insert(mesh).second) continue;
    const auto bound = bind(operation, mesh);
    for (const Rank& rank : bound->placement.ranks()) {
      if (!topology_.knows(rank.process)) {
        fail(
            "{}: mesh {} has devices that are unnamed or in a process that has not joined; call "
            "initialize in every process, and use create_mesh",
            operation, mesh.summary());
      }
      processes.insert(rank.process);
    }
  }
  return {processes.begin(), processes.end()};
}

Memory Session::memory_of(const Rank& rank) const {
  if (rank.kind == DeviceKind::kCpu) return Memory::host();
  return Memory::gpu(links_ ? links_->gpu() : rank.unit % gpu_support().num_gpus);
}

std::int32_t Session::device_in(std::string_view operation, Memory memory) const {
  if (!links_) return memory.ordinal;
  if (memory.is_gpu() && memory.ordinal != links_->gpu()) {
    fail(
        "{}: the array is on {}, but this rank uses GPU {}; move it there, or pass gpu to "
        "initialize",
        operation, memory.to_string(), links_->gpu());
  }
  return 0;
}

}  // namespace shardmesh
