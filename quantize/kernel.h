#pragma once

#include <memory>
#include <vector>

#include "shardmesh/quantize/task.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh::quantize {

/// Tasks in one memory, none of which reads what another writes.
struct Tasks {
  std::vector<Task> tasks;
  std::vector<Port> ports;
};

/// Tasks that are ready to run, any number of times.
class Kernel {
 public:
  virtual ~Kernel() = default;
  /// Returns the number of launches. On a GPU it only enqueues; the host takes no queue.
  virtual int run(const QueuePtr& queue) const = 0;
};

std::unique_ptr<Kernel> cpu_kernel(Tasks tasks);
std::unique_ptr<Kernel> gpu_kernel(int ordinal, const Tasks& tasks);

}  // namespace shardmesh::quantize
