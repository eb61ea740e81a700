#include "shardmesh/device/exec/stream_order.h"

#include <map>
#include <mutex>
#include "shardmesh/core/per_process.h"

namespace shardmesh {
namespace {

struct LastOperations {
  struct Operation {
    std::vector<std::int32_t> group;
    QueuePtr queue;
  };

  std::mutex mutex;
  std::map<Memory, Operation> by_gpu;
};

}  // namespace

void follow_last_operation(const std::vector<std::int32_t>& nccl_group, const Queues& queues) {
  if (queues.capturing()) return;  // The caller orders a graph's replays.
  auto& operations = per_process<LastOperations>();
  const std::lock_guard lock(operations.mutex);
  for (const auto& [memory, queue] : queues.gpus()) {
    LastOperations::Operation& last = operations.by_gpu[memory];
    const bool ordered = !nccl_group.empty() && last.group == nccl_group;
    if (last.queue && last.queue != queue && !ordered) queue->wait_for(*last.queue);
    last.group = nccl_group;
    last.queue = queue;
  }
}

}  // namespace shardmesh
