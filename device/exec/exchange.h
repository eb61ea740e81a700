#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardmesh/collectives/communicator.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/device/exec/binding.h"

namespace shardmesh {

/// What one run works with.
struct RunContext {
  const Session& session;
  Resources& resources;
  Binding& binding;
  Communicator::Call* call = nullptr;  ///< Null within one process.
  Link* own_gpus = nullptr;            ///< Between this process's, if it sends among them.
};

/// The messages of one stage, for all the ranks of this process.
class Exchange {
 public:
  /// Takes the stage's messages of the local rank numbered `index`.
  void add(const Session& session, const Arrangement& arrangement, std::size_t index,
           const Rank& rank, Stage& stage);
  /// Call after the last `add`.
  void finish();

  bool uses_own_gpus() const { return !between_gpus_.sends.empty(); }
  /// Sent and received.
  std::size_t num_messages() const;
  bool empty() const { return num_messages() == 0 && !collective_; }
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

    std::size_t size() const { return sends.size() + receives.size(); }
  };

  void run_collective(const RunContext& context, const Queues& queues) const;
  void run_across_bus(const RunContext& context, const Queues& queues) const;
  void run_between_gpus(const RunContext& context, const Queues& queues) const;
  /// `carrier` is the memory that the link reads and writes.
  static void run_remote(const Ends& ends, Memory carrier, const RunContext& context,
                         const Queues& queues);

  Ends across_bus_;    // Between the host and a GPU of this process.
  Ends between_gpus_;  // Of this process.
  Ends by_nccl_;
  Ends by_host_;
  std::optional<CollectiveCall> collective_;
  Memory collective_memory_;
  std::int64_t bytes_sent_ = 0;
  std::int64_t bytes_sent_between_hosts_ = 0;
};

}  // namespace shardmesh
