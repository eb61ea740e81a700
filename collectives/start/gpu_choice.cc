#include "shardmesh/collectives/start/gpu_choice.h"

#include <algorithm>
#include <map>
#include <set>

namespace shardmesh {

std::vector<int> choose_gpus(const Topology& topology, const std::vector<Introduction>& members) {
  std::map<std::pair<std::string, std::string>, std::vector<std::size_t>> by_job_and_host;
  for (std::size_t p = 0; p < members.size(); ++p) {
    by_job_and_host[{topology.clients[p].job, members[p].host}].push_back(p);
  }
  std::vector<int> gpus(members.size());
  for (const auto& entry : by_job_and_host) {
    const std::vector<std::size_t>& processes = entry.second;
    std::set<int> local_ranks;
    for (const std::size_t p : processes) {
      if (members[p].local_rank) local_ranks.insert(*members[p].local_rank);
    }
    for (int place = 0; place < std::ssize(processes); ++place) {
      const Introduction& member = members[processes[place]];
      const int on_host = local_ranks.size() == processes.size() ? *member.local_rank : place;
      gpus[processes[place]] =
          member.wanted_gpu.value_or(on_host % std::max(static_cast<int>(member.gpus.size()), 1));
    }
  }
  return gpus;
}

int choose_gpu_alone(std::optional<int> wanted, const LaunchFacts& launch, int num_gpus) {
  return wanted.value_or(launch.local_rank.value_or(launch.rank) % num_gpus);
}

}  // namespace shardmesh
