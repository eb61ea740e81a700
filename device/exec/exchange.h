#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardmesh/device/exec/queues.h"
#include "shardmesh/device/exec/resources.h"
#include "shardmesh/device/world.h"

namespace shardmesh {

/// What one run of an Executable works with.
struct RunContext {
  const World& world;
  Resources& resources;
  std::span<void* const> bases;
  std::span<void* const> scratch;  ///< By local rank.
  /// Between processes, or else between this process's GPUs; null if neither is needed.
  Transport* transport;
  /// The memory that the transport reads and writes, between processes.
  Memory carrier;
};

/// The messages of one stage, for all the ranks of this process.
class Exchange {
 public:
  /// Takes the stage's messages of the local rank numbered `index`.
  void add(const World& world, std::size_t index, const Rank& rank, Stage& stage);
  /// Call after the last `add`.
  void finish();

  bool uses_local_nccl() const { return !between_gpus_.sends.empty(); }
  std::size_t size() const;
  void run(const RunContext& context, const Queues& queues) const;

 private:
  struct End {
    std::size_t index;
    Rank rank;
    Memory memory;
    Message message;
  };
  struct Ends {
    std::vector<End> sends;
    std::vector<End> receives;
  };

  static void* pointer(const RunContext& context, std::size_t index, Address address);
  void run_across_bus(const RunContext& context, const Queues& queues) const;
  void run_between_gpus(const RunContext& context, const Queues& queues) const;
  void run_remote(const RunContext& context, const Queues& queues) const;

  Ends across_bus_;    // Between the host and a GPU of this process.
  Ends between_gpus_;  // Of this process.
  Ends remote_;
  std::optional<CollectiveCall> collective_;
  std::int64_t bytes_sent_ = 0;
  std::int64_t bytes_sent_between_hosts_ = 0;
};

}  // namespace shardmesh
