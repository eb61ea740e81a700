#include "shardmesh/plan/pooling.h"

#include <algorithm>
#include <set>

#include "shardmesh/plan/tiling.h"

namespace shardmesh {

Placement pool_ranks(const Placement& placement, const std::map<Rank, Rank>& pools) {
  // Processes name their devices alike, so `copy` also says which rank a slot came from.
  std::map<Rank, std::int32_t> sizes;
  std::map<Rank, std::int32_t> seats;
  for (const auto& [rank, pool] : pools) seats[rank] = sizes[pool]++;
  std::vector<Slot> slots = placement.slots();
  for (Slot& slot : slots) {
    const auto found = pools.find(slot.rank);
    if (found == pools.end()) continue;
    slot.copy = slot.copy * sizes[found->second] + seats[slot.rank];
    slot.rank = found->second;
  }
  return Placement(std::move(slots));
}

std::vector<BoxOp> share_out(const std::vector<BoxOp>& ops,
                             std::span<const std::int32_t> gpu_of_base, std::int32_t gpu) {
  std::vector<BoxOp> own;
  for (const BoxOp& op : ops) {
    std::set<std::int32_t> gpus;
    for (const Operand& sink : op.destinations) gpus.insert(gpu_of_base[sink.address.base]);
    if (!gpus.contains(gpu)) continue;
    if (op.sources.size() <= 1) {
      std::erase_if(own.emplace_back(op).destinations,
                    [&](const Operand& sink) { return gpu_of_base[sink.address.base] != gpu; });
      continue;
    }
    const auto boundary = [&](std::int64_t k) {
      return cut(num_elements(op.extent), k, std::ssize(gpus), kCutGrain);
    };
    const std::int64_t turn = std::distance(gpus.begin(), gpus.find(gpu));
    append_part(op, {boundary(turn), boundary(turn + 1)}, own);
  }
  return own;
}

}  // namespace shardmesh
