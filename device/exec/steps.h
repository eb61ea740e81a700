#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "shardmesh/collectives/direct/flow.h"
#include "shardmesh/device/exec/exchange.h"
#include "shardmesh/device/exec/ferry.h"
#include "shardmesh/plan/passes.h"

namespace shardmesh {

/// A pool of GPU memory on which this process launches.
struct Pool {
  Rank rank;
  /// This process's GPUs in the pool, by their numbers in `gpu_of_base`.
  std::map<std::int32_t, Memory> gpus;
  std::vector<std::int32_t> gpu_of_base;  ///< Empty if the pool is on one GPU.
  std::int32_t first_foreign_base = INT32_MAX;
  Windows windows;
  /// By base, if the pool is this process's host memory and one of its GPUs; else empty.
  std::vector<bool> on_host;
  std::int64_t max_scratch = 0;  ///< For the ferries between those two.
};

/// What a launch on other processes' memory waits for, and tells them.
class Gate {
 public:
  virtual ~Gate() = default;
  /// Returns the launch's guard. `owners` are those whose windows it uses. It is `first` if no
  /// other work of the run comes before it.
  virtual const std::uint32_t* before(std::span<const std::int32_t> owners, bool first,
                                      const QueuePtr& queue) = 0;
  virtual void after(std::span<const std::int32_t> owners, const QueuePtr& queue) = 0;
};

/// This process's schedules, as launches, ferries, flows and exchanges in order. Once it is
/// compiled, threads may share it.
///
/// Slight rounds are made afresh in each run, a few at a time. Then the session, the arrangement
/// and what the views point to must outlive it.
class Steps {
 public:
  struct LocalRank {
    Memory memory;
    std::int64_t scratch_bytes;
  };

  Steps(const Session& session, const Plan& plan, const Arrangement& arrangement,
        const ComponentViews& views, const Pool* pool = nullptr);

  const std::vector<LocalRank>& ranks() const { return ranks_; }
  /// The processes that make this one's NCCL calls with it; empty if it makes none.
  const std::vector<std::int32_t>& nccl_group() const { return nccl_group_; }
  /// The GPUs of this process among which it sends; empty if it does not.
  const std::vector<std::int32_t>& own_gpus() const { return own_gpus_; }
  /// By owner, in the order of the launches.
  const std::map<std::int32_t, std::vector<Duty>>& duties() const { return duties_; }
  /// Its ops, pieces and messages.
  std::int64_t num_parts() const { return num_parts_; }
  /// The host memory of the compiled programs.
  std::int64_t program_bytes() const;

  void compile(Binding& binding, Pointers pointers);
  void run(const RunContext& context, const Queues& queues, Gate* gate = nullptr) const;

 private:
  struct Launch {
    std::size_t rank;
    Memory memory;
    std::vector<BoxOp> ops;  // Until it is compiled.
    std::vector<std::int32_t> window_owners;
    std::unique_ptr<Program> program;
  };
  struct Step {
    int lane;
    std::vector<Launch> launches;
    std::vector<Ferry> ferries;  // Of the only rank.
    direct::Flow flow;
    Exchange exchange;
  };

  struct Script;

  Steps() = default;
  /// By round and stage.
  using Draft = std::map<std::pair<std::int64_t, std::size_t>, Step>;
  void add_round(const Script& script, std::size_t rank, std::int64_t number, Round round,
                 Draft& draft);
  void finish(Draft draft);
  void run_script(const RunContext& context, const Queues& queues, Gate* gate) const;
  void add_launches(Step& step, std::size_t rank, std::vector<BoxOp> ops, const Pool* pool);
  void add_crossing(Step& step, std::vector<BoxOp> ops, const Pool& pool);
  void run_step(const Step& step, const RunContext& context, const Queues& queues, Gate* gate,
                bool& first) const;

  std::vector<LocalRank> ranks_;
  std::vector<Step> steps_;
  std::shared_ptr<Script> script_;  // Only for slight rounds.
  bool two_lanes_ = false;
  bool spans_own_gpus_ = false;
  std::vector<std::int32_t> nccl_group_;
  std::vector<std::int32_t> own_gpus_;
  std::map<std::int32_t, std::vector<Duty>> duties_;
  std::int64_t num_parts_ = 0;
};

}  // namespace shardmesh
