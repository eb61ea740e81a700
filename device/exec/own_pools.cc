#include "shardmesh/device/exec/own_pools.h"

#include <algorithm>
#include <mutex>

#include "shardmesh/core/per_process.h"
#include "shardmesh/runtime/gpu.h"
#include "shardmesh/runtime/sharing.h"

namespace shardmesh {
namespace {

const GpuSharing& sharing_of(Memory gpu) {
  struct All {
    std::mutex mutex;
    std::map<Memory, std::unique_ptr<GpuSharing>> by_gpu;
  };
  All& all = per_process<All>();
  const std::lock_guard lock(all.mutex);
  std::unique_ptr<GpuSharing>& found = all.by_gpu[gpu];
  if (!found) found = make_gpu_sharing(gpu.ordinal);
  return *found;
}

bool is_reachable(const DTensor& tensor) {
  return std::ranges::all_of(tensor.storage(), [](const DTensor::Storage& storage) {
    const Memory memory = storage.buffer->memory();
    const auto address = reinterpret_cast<std::uintptr_t>(storage.data);
    return memory.is_gpu() &&
           (address == 0 || sharing_of(memory).find(address).kind == Allocation::Kind::kWhole);
  });
}

}  // namespace

bool may_pool_own_gpus(const Session& session, std::span<const Request> requests,
                       const Resources& resources) {
  if (session.links() != nullptr || !session.settings().peer_access) return false;
  return std::ranges::all_of(requests, [&](const Request& request) {
    bool reachable = resources.allocator == resources.built_in ||
                     !(request.allocates() || request.has_quantized());
    const auto check = [&](const DTensor& tensor) {
      reachable = reachable && is_reachable(tensor);
    };
    request.source.for_each_stored(check);
    request.out.for_each_stored(check);
    return reachable;
  });
}

std::optional<Pool> pool_own_gpus(const Session& session, const Plan& plan,
                                  const ComponentIndex& components, Arrangement& arrangement) {
  const std::vector<Rank>& ranks = plan.ranks();
  if (ranks.size() < 2 || ranks[0].kind != DeviceKind::kGpu) return std::nullopt;
  Pool pool{ranks[0]};
  std::uint64_t wanted = 0;
  for (const Rank& rank : ranks) {
    pool.gpus[rank.unit] = session.memory_of(rank);
    wanted |= std::uint64_t{1} << session.memory_of(rank).ordinal;
  }
  for (const auto& gpu : pool.gpus) {
    if ((gpus_in_reach(gpu.second.ordinal) & wanted) != wanted) return std::nullopt;
  }
  for (const Rank& rank : ranks) {
    arrangement.pools[rank] = pool.rank;
    for (const auto& other : pool.gpus)
      sharing_of(pool.gpus[rank.unit]).reach(other.second.ordinal);
  }
  pool.gpu_of_base.resize(components.num_bases());
  for (const ComponentIndex::Entry& entry : components.entries())
    pool.gpu_of_base[entry.base] = entry.unit;
  return pool;
}

std::optional<Pool> pool_across_bus(const Session& session, const Plan& plan, std::int64_t bytes,
                                    const ComponentIndex& components, Arrangement& arrangement) {
  const std::vector<Rank>& ranks = plan.ranks();
  const auto is_own = [&](const Rank& rank) { return rank.process == session.self(); };
  if (ranks.size() != 2 || ranks[0].kind == ranks[1].kind || !std::ranges::all_of(ranks, is_own) ||
      std::min(bytes, plan.rounds().cap()) < Ferry::kLeastBytes) {
    return std::nullopt;
  }
  Pool pool{.rank = ranks[1], .max_scratch = plan.rounds().cap()};
  for (const Rank& rank : ranks) arrangement.pools[rank] = pool.rank;
  pool.on_host.resize(components.num_bases());
  for (const ComponentIndex::Entry& entry : components.entries())
    pool.on_host[entry.base] = !entry.form->memory.is_gpu();
  return pool;
}

}  // namespace shardmesh
