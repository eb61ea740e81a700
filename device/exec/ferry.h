#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardmesh/collectives/session.h"
#include "shardmesh/device/exec/queues.h"
#include "shardmesh/plan/crossing.h"

namespace shardmesh {

/// Runs ops between the host's memory and one GPU's at the speed of the bus. The host's threads
/// fill or empty one pinned berth while others cross. Once it is compiled, threads may share it.
class Ferry {
 public:
  /// Less than this is better copied by the driver, and so is what must be staged in less.
  static constexpr std::int64_t kLeastBytes = std::int64_t{2} << 20;

  Ferry(std::vector<BoxOp> ops, Bound bound, Memory gpu, std::int64_t max_scratch);

  /// Of the GPU's memory, at kScratchBase.
  std::int64_t scratch_bytes() const { return scratch_bytes_; }
  std::int64_t bytes_carried() const { return bytes_carried_; }
  std::int64_t num_copies() const { return num_copies_; }
  std::int64_t num_launches() const { return num_launches_; }
  std::int64_t host_bytes() const;

  void compile(std::span<void* const> bases, Pointers pointers);
  /// After the work on `queues`. It returns when its own has ended.
  void run(const Session& session, std::span<void* const> bases, const Queues& queues) const;

 private:
  struct Sailing {
    Trip trip;  // Its ops go when it is compiled.
    std::unique_ptr<Program> on_host;
    std::unique_ptr<Program> on_gpu;
    std::unique_ptr<Program> pageable;  // For the runs in the host's tensors, if not pinned.
  };
  class Voyage;

  Bound bound_;
  Memory gpu_;
  std::vector<Sailing> sailings_;
  std::int64_t berth_bytes_ = 0;
  std::int64_t scratch_bytes_ = 0;
  std::int64_t bytes_carried_ = 0;
  std::int64_t num_copies_ = 0;
  std::int64_t num_launches_ = 0;
};

/// Contiguous bytes between the host's memory and a GPU's.
struct BusCopy {
  void* to;
  const void* from;
  std::int64_t bytes;
  Bound bound;
  Memory gpu;
};

/// After the work on `queues`. It returns when its own has ended.
void copy_across_bus(const Session& session, std::span<const BusCopy> copies, const Queues& queues);

}  // namespace shardmesh
