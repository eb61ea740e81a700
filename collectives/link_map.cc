#include "shardmesh/collectives/link_map.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "shardmesh/collectives/start/gpu_choice.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {
namespace {

bool is_gpu(const Rank& rank) { return rank.kind == DeviceKind::kGpu; }

void add_once(std::vector<std::int32_t>& ascending, std::int32_t process) {
  if (ascending.empty() || ascending.back() != process) ascending.push_back(process);
}

}  // namespace

LinkMap::LinkMap(const Topology& topology, std::vector<Introduction> members, bool has_store)
    : members_(std::move(members)), gpus_(choose_gpus(topology, members_)), has_store_(has_store) {
  has_gloo_ = has_store && std::ranges::all_of(members_, [](const Introduction& member) {
                return member.has_gloo && !member.has_mpi;
              });
  std::set<std::string> jobs_without_mpi;
  for (std::size_t p = 0; p < members_.size(); ++p) {
    if (!members_[p].has_mpi) jobs_without_mpi.insert(topology.clients[p].job);
  }
  using Text = std::string_view;
  std::map<std::tuple<Text, Text, Text, Text>, std::int32_t> neighbourhoods;
  std::map<std::pair<Text, Text>, std::int32_t> nccl_gpus;
  std::map<std::tuple<std::int32_t, std::int32_t, Text>, std::vector<std::int32_t>> shared_gpus;
  for (std::int32_t p = 0; p < std::ssize(members_); ++p) {
    const Introduction& member = members_[p];
    const Locality& at = member.locality;
    const Client& client = topology.clients[p];
    Classes& own = classes_.emplace_back(Classes{p, -1, -1, -1});
    if (at.obstacle.empty()) {
      own.neighbourhood =
          neighbourhoods.try_emplace({member.host, at.kernel, at.user, at.container}, p)
              .first->second;
    }
    if (!jobs_without_mpi.contains(client.job)) own.mpi_world = p - client.task;
    if (!has_gpu(p)) continue;
    own.nccl_gpu = nccl_gpus.try_emplace({member.nccl_host, uuid(p)}, p).first->second;
    if (!has_store && own.nccl_gpu == p) nccl_world_.push_back(p);
    auto& sharers = shared_gpus[{own.neighbourhood, own.nccl_gpu, at.gpu_container}];
    if (sharers.size() == kLargestCrew) sharers.clear();
    sharers.push_back(p);
    own.shared_gpu = sharers[0];
  }
}

std::vector<std::int32_t> LinkMap::neighbours_of(std::int32_t process) const {
  std::vector<std::int32_t> found;
  for (std::int32_t p = 0; p < std::ssize(members_); ++p) {
    if (p != process && are_neighbours(p, process)) found.push_back(p);
  }
  return found;
}

bool LinkMap::reaches(std::int32_t from, std::int32_t to) const {
  const std::vector<Introduction::Gpu>& seen = members_[from].gpus;
  const auto ordinal = std::ranges::find(seen, uuid(to), &Introduction::Gpu::uuid) - seen.begin();
  return ordinal < std::ssize(seen) && (seen[gpus_[from]].reach >> ordinal & 1U) != 0;
}

bool LinkMap::may_pool(std::int32_t a, std::int32_t b) const {
  if (!has_gpu(a) || !has_gpu(b)) return false;
  if (classes_[a].shared_gpu == classes_[b].shared_gpu) return true;
  return are_neighbours(a, b) && reaches(a, b) && reaches(b, a) &&
         members_[a].locality.gpu_container == members_[b].locality.gpu_container;
}

bool LinkMap::nccl_can_join(std::span<const std::int32_t> processes) const {
  // The id of the one communicator comes from process 0.
  if (!has_store_ && !(has_gpu(0) && std::ranges::includes(nccl_world_, processes))) return false;
  std::set<std::int32_t> gpus;
  return std::ranges::all_of(processes, [&](std::int32_t p) {
    return has_gpu(p) && gpus.insert(classes_[p].nccl_gpu).second;
  });
}

bool LinkMap::hosts_can_join(std::span<const std::int32_t> processes) const {
  return has_store_ || std::ranges::all_of(processes, [&](std::int32_t p) {
           return are_neighbours(p, processes[0]);
         });
}

bool LinkMap::needs_store(std::span<const std::int32_t> processes) const {
  return std::ranges::any_of(
      processes, [&](std::int32_t p) { return host_link(p, processes[0]) == LinkKind::kStore; });
}

LinkKind LinkMap::host_link(std::int32_t a, std::int32_t b) const {
  if (are_neighbours(a, b)) return LinkKind::kSharedMemory;
  if (classes_[a].mpi_world >= 0 && classes_[a].mpi_world == classes_[b].mpi_world) {
    return LinkKind::kMpi;
  }
  return has_gloo_ ? LinkKind::kGloo : has_store_ ? LinkKind::kStore : LinkKind::kNone;
}

std::string LinkMap::why_apart(std::int32_t a, std::int32_t b) const {
  const Locality& first = members_[a].locality;
  const Locality& second = members_[b].locality;
  if (!first.obstacle.empty()) return first.obstacle;
  if (!second.obstacle.empty()) return "there, " + second.obstacle;
  if (members_[a].host != members_[b].host || first.kernel != second.kernel) {
    return "it is on another host";
  }
  return first.user != second.user ? "it belongs to another user" : "it is in another container";
}

LinkChoice LinkMap::explain_host_link(std::int32_t a, std::int32_t b) const {
  const LinkKind kind = host_link(a, b);
  if (kind == LinkKind::kSharedMemory) return {kind, "it is on this host"};
  return {kind, why_apart(a, b) + (kind == LinkKind::kStore  ? ", and neither MPI nor Gloo joins it"
                                   : kind == LinkKind::kNone ? ", and the job has no store"
                                                             : "")};
}

LinkChoice LinkMap::explain_gpu_link(std::int32_t a, std::int32_t b) const {
  if (!has_gpu(a) || !has_gpu(b)) return {LinkKind::kNone, "one of the two has no GPU"};
  if (classes_[a].shared_gpu == classes_[b].shared_gpu) {
    return {LinkKind::kCudaIpc, "it is on this GPU"};
  }
  if (may_pool(a, b)) return {LinkKind::kCudaIpc, "its GPU has peer access, which was asked for"};
  if (classes_[a].nccl_gpu != classes_[b].nccl_gpu) {
    return {LinkKind::kNccl, members_[a].nccl_host == members_[b].nccl_host
                                 ? "it is on another GPU"
                                 : "NCCL takes it for another host"};
  }
  return {host_link(a, b),
          "it is on this GPU, which NCCL refuses, and cannot share memory: " + why_apart(a, b)};
}

void LinkMap::form_pools(std::span<const Rank> ranks, std::int32_t self,
                         Arrangement& arrangement) const {
  // With peer access, one pool may span GPUs. It then holds the whole operation, and so sends
  // nothing: all its GPUs could not wait for one's messages.
  const bool one_pool =
      ranks.size() <= kLargestCrew && std::ranges::all_of(ranks, [&](const Rank& a) {
        return is_gpu(a) && std::ranges::all_of(ranks, [&](const Rank& b) {
                 return may_pool(a.process, b.process);
               });
      });
  std::map<std::int32_t, std::vector<Rank>> by_gpu;
  for (const Rank& rank : ranks) {
    if (is_gpu(rank) && has_gpu(rank.process)) {
      by_gpu[classes_[rank.process].shared_gpu].push_back(rank);
    }
  }
  for (const auto& entry : by_gpu) {
    const std::vector<Rank>& sharers = entry.second;
    if (!one_pool && sharers.size() == 1) continue;
    const bool own = one_pool || std::ranges::count(sharers, self, &Rank::process) > 0;
    for (const Rank& rank : sharers) {
      arrangement.pools[rank] = one_pool ? ranks[0] : sharers[0];
      if (own) arrangement.crew[rank.process] = sharers[0].process;
    }
  }
}

Arrangement LinkMap::arrange(std::span<const Rank> ranks, bool from_gpu_to_gpu,
                             std::int32_t self) const {
  Arrangement result;
  if (from_gpu_to_gpu) form_pools(ranks, self, result);
  // Of a pool, only the rank that stands for it sends and receives.
  std::vector<std::int32_t> members;
  std::vector<std::int32_t> talkers;
  std::vector<std::int32_t> gpu_talkers;
  bool has_cpus = false;
  for (const Rank& rank : ranks) {
    add_once(members, rank.process);
    has_cpus = has_cpus || !is_gpu(rank);
    const auto pooled = result.pools.find(rank);
    if (pooled != result.pools.end() && pooled->second != rank) continue;
    add_once(talkers, rank.process);
    if (is_gpu(rank)) add_once(gpu_talkers, rank.process);
  }
  result.num_neighbours = std::ranges::count_if(
      members, [&](std::int32_t p) { return p != self && are_neighbours(p, self); });
  if (talkers.size() == 1) return result;

  if (!gpu_talkers.empty() && nccl_can_join(talkers)) {
    result.nccl = Arrangement::Nccl::kForAll;
    result.nccl_group = talkers;
    result.uses_near = has_cpus;
    result.has_collectives = has_store_ && result.pools.empty();
    return result;
  }
  if (!hosts_can_join(members)) {
    fail<Unavailable>(
        "this job was started with only NCCL between its hosts, so {}; start it with mpirun, a "
        "directory or a store",
        gpu_talkers.empty() ? "CPU meshes cannot span them"
                            : "only the first process on each GPU can reach other hosts");
  }
  if (from_gpu_to_gpu && gpu_talkers.size() > 1 && nccl_can_join(gpu_talkers)) {
    result.nccl = Arrangement::Nccl::kBetweenGpus;
    result.nccl_group = gpu_talkers;
  }
  result.uses_near = result.uses_far = true;
  std::set<std::int32_t> neighbourhoods;
  result.has_collectives = gpu_talkers.empty() && std::ranges::all_of(members, [&](std::int32_t p) {
                             return classes_[p].mpi_world >= 0 &&
                                    classes_[p].mpi_world == classes_[members[0]].mpi_world &&
                                    neighbourhoods.insert(classes_[p].neighbourhood).second;
                           });
  return result;
}

}  // namespace shardmesh
