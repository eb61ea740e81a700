#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardmesh/collectives/operation.h"
#include "shardmesh/plan/schedule.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {

/// Where a message starts or ends: a process, and for a transport within one process, a GPU.
struct Endpoint {
  std::int32_t process = 0;
  std::int32_t gpu = 0;
};

/// One end of a message, with its pointer. Between two endpoints, sends match receives in order.
struct Wire {
  Endpoint local;
  Endpoint peer;
  void* data;
  std::int64_t bytes;
  Queue* queue;  ///< Null for host memory.
};

/// Moves bytes between ranks. A host transport returns when the data has arrived; a GPU transport
/// when the work is queued. All of an operation's members make the same calls, in the same order,
/// one operation at a time.
class Transport {
 public:
  virtual ~Transport() = default;

  /// Whether `begin` itself compares the operation with the peers'.
  virtual bool confirms() const = 0;
  virtual bool has_collectives() const = 0;

  /// Precedes an announced operation's calls below, which `group` makes among itself.
  virtual void begin(const Operation& operation, const std::vector<std::int32_t>& group) = 0;
  virtual void exchange(std::span<const Wire> sends, std::span<const Wire> receives) = 0;
  virtual void collective(const CollectiveCall& call, const void* input, void* output,
                          Queue* queue) = 0;
};

}  // namespace shardmesh
