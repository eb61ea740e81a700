#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardmesh/device/exec/exchange.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/exec/trace.h"
#include "shardmesh/device/tensor/recipe.h"

namespace shardmesh {

/// The memory of one run: the base pointers, and the buffers behind them.
struct Binding {
  std::vector<void*> bases;  ///< The scratch's, then each tensor's sources and destinations.
  std::vector<Buffer*> read;
  std::vector<Buffer*> written;
  std::vector<std::unique_ptr<Buffer>> scratch;
  std::vector<void*> scratch_bases;  ///< By local rank.

  /// Orders the coming work after the earlier uses of each buffer.
  void use(const Queues& queues) const;
  /// `Buffer::abandon`, for each.
  void abandon() const;
};

/// This process's part of a plan, compiled for the forms of its tensors. Threads may share it.
class Executable {
 public:
  /// Plans, and refuses bad arguments. Until `compile`, it can do all but run.
  Executable(std::shared_ptr<const World> world, std::string operation,
             std::span<const Request> requests, const PlanOptions& options);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  const World& world() const { return *world_; }
  /// Those that it touches.
  const std::vector<Memory>& memories() const { return memories_; }
  /// Roughly the memory that it keeps.
  std::int64_t cost() const { return cost_; }
  std::int64_t scratch_bytes() const;

  /// Allocates the staging memory, and appends each request's result to `results`.
  Binding bind(std::span<const Request> requests, Resources& resources, const Queues& queues,
               std::vector<DTensor>& results) const;
  void compile(Binding& binding, Pointers pointers);
  /// The caller has called `binding.use`.
  void run(Binding& binding, Resources& resources, const Queues& queues) const;

  /// Runs a step whose failure here would leave the peers waiting, so that it fails the job.
  template <class Step>
  void or_fail_job(Step step) const {
    try {
      step();
    } catch (const std::exception& error) {
      fail_job(error);
      throw;
    }
  }

 private:
  struct Launch {
    std::size_t rank;
    std::vector<BoxOp> ops;  // Until it is compiled.
    std::unique_ptr<Program> program;
  };
  struct Step {
    int lane;
    std::vector<Launch> launches;
    Exchange exchange;
  };
  struct LocalRank {
    Memory memory;
    std::int64_t scratch_bytes;
  };

  void find_members(const Plan& plan);
  void lay_out(const Plan& plan, const ComponentViews& views);
  void run_steps(const RunContext& context, Binding& binding, const Queues& queues) const;
  void run_alone(Binding& binding, Resources& resources, const Queues& queues) const;
  void run_in_job(Binding& binding, Resources& resources, const Queues& queues) const;
  void fail_job(const std::exception& error) const;

  std::shared_ptr<const World> world_;
  std::string name_;
  Trace trace_;
  std::vector<std::shared_ptr<const Recipe>> recipes_;  // By tensor; null where `out` is given.
  std::vector<Memory> memories_;
  std::vector<LocalRank> ranks_;
  std::vector<Step> steps_;
  bool two_lanes_ = false;
  std::size_t num_bases_ = 1;
  std::int64_t bytes_written_ = 0;
  std::int64_t cost_ = 0;

  OperationPtr operation_;           // Null unless this process works with others.
  Memory carrier_;                   // Where the transport between processes reads and writes.
  std::vector<std::int32_t> group_;  // For the transport: processes, or else this process's GPUs.
};

}  // namespace shardmesh
