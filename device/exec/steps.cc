#include "shardmesh/device/exec/steps.h"

#include <algorithm>

#include "shardmesh/core/contains.h"
#include "shardmesh/plan/pooling.h"

namespace shardmesh {

Steps::Steps(const Session& session, const Plan& plan, const Arrangement& arrangement,
             const ComponentViews& views, const Pool* pool) {
  const Links* links = session.links();
  // A group of a native collective that has only empty shards needs no communicator.
  if (!plan.native() && contains(arrangement.nccl_group, session.self())) {
    nccl_group_ = arrangement.nccl_group;
  }
  std::map<std::pair<std::size_t, std::size_t>, Step> steps;  // By round and stage.
  for (const Rank& rank : plan.ranks()) {
    const Pool* own_pool = pool != nullptr && rank == pool->rank ? pool : nullptr;
    if (own_pool == nullptr && rank.process != session.self()) continue;
    Reach reach;
    if (own_pool != nullptr) reach.first_foreign_base = pool->first_foreign_base;
    if (arrangement.uses_near && rank.kind == DeviceKind::kCpu) {
      reach.is_direct = [&](const Rank& peer) {
        return peer.kind == DeviceKind::kCpu &&
               links->map().are_neighbours(rank.process, peer.process);
      };
    }
    Schedule schedule = make_schedule(plan, rank, views, reach);
    two_lanes_ = schedule.lanes > 1;
    ranks_.push_back({session.memory_of(rank), schedule.scratch_bytes});
    for (std::size_t r = 0; r < schedule.rounds.size(); ++r) {
      for (std::size_t s = 0; s < schedule.rounds[r].size(); ++s) {
        Stage& stage = schedule.rounds[r][s];
        Step& step = steps[{r, s}];
        step.lane = static_cast<int>(r % schedule.lanes);
        if (stage.collective && rank.kind == DeviceKind::kGpu)
          nccl_group_ = stage.collective->group;
        add_launches(step, std::move(stage.ops), own_pool);
        if (!stage.offers.empty() || !stage.intakes.empty()) {
          step.flow = direct::Flow(std::move(stage.offers), std::move(stage.intakes),
                                   direct::largest_record(arrangement.num_neighbours));
        }
        step.exchange.add(session, arrangement, ranks_.size() - 1, rank, stage);
      }
    }
  }
  // Passes through one window cannot overlap.
  two_lanes_ = two_lanes_ && duties_.empty();
  spans_own_gpus_ = pool != nullptr && pool->gpus.size() > 1;

  bool sends_to_own_gpus = false;
  for (auto& entry : steps) {
    Step& step = steps_.emplace_back(std::move(entry.second));
    step.exchange.finish();
    sends_to_own_gpus |= step.exchange.uses_own_gpus();
    num_parts_ += static_cast<std::int64_t>(step.exchange.num_messages() + 4 * step.flow.size());
  }
  for (const LocalRank& rank : ranks_) {
    if (sends_to_own_gpus && rank.memory.is_gpu() && !contains(own_gpus_, rank.memory.ordinal)) {
      own_gpus_.push_back(rank.memory.ordinal);
    }
  }
}

void Steps::add_launches(Step& step, std::vector<BoxOp> ops, const Pool* pool) {
  num_parts_ += std::ssize(ops);
  const std::size_t rank = ranks_.size() - 1;
  if (pool == nullptr) {
    if (!ops.empty()) step.launches.push_back({rank, ranks_[rank].memory, std::move(ops)});
    return;
  }
  const auto add = [&](Memory memory, std::vector<BoxOp> own) {
    for (Pass& pass : cut_into_passes(std::move(own), pool->windows)) {
      Launch& launch = step.launches.emplace_back(Launch{rank, memory, std::move(pass.ops)});
      for (auto& [owner, duty] : pass.duties) {
        launch.window_owners.push_back(owner);
        duties_[owner].push_back(std::move(duty));
      }
    }
  };
  if (pool->gpu_of_base.empty()) return add(pool->gpus.begin()->second, std::move(ops));
  for (const auto& [gpu, memory] : pool->gpus) add(memory, share_out(ops, pool->gpu_of_base, gpu));
}

void Steps::compile(Binding& binding, Pointers pointers) {
  for (Step& step : steps_) {
    for (Launch& launch : step.launches) {
      launch.program =
          backend(launch.memory)
              .compile(std::move(launch.ops), binding.bases_for(launch.rank), pointers);
    }
  }
}

void Steps::run(const RunContext& context, const Queues& queues, Gate* gate) const {
  if (spans_own_gpus_) queues.meet();
  // Odd rounds go on a second stream, where their packing overlaps the even rounds' exchange.
  const std::optional<Queues> side =
      two_lanes_ && !queues.capturing() ? std::optional(queues.fork()) : std::nullopt;
  try {
    bool first = true;
    for (const Step& step : steps_) {
      run_step(step, context, side && step.lane == 1 ? *side : queues, gate, first);
    }
  } catch (...) {
    if (side) queues.join(*side);
    throw;
  }
  if (side) queues.join(*side);
  if (spans_own_gpus_) queues.meet();
}

void Steps::run_step(const Step& step, const RunContext& context, const Queues& queues, Gate* gate,
                     bool& first) const {
  Resources& counters = context.resources;
  const auto launch_all = [&] {
    for (const Launch& launch : step.launches) {
      const QueuePtr& queue = queues[launch.memory];
      const bool gated = gate != nullptr && launch.memory.is_gpu();
      const std::uint32_t* guard =
          gated ? gate->before(launch.window_owners, first, queue) : nullptr;
      launch.program->run(context.binding.bases_for(launch.rank), queue, guard);
      if (gated) gate->after(launch.window_owners, queue);
      ++counters.launches;
      first = false;
    }
  };
  if (step.flow.empty()) {
    launch_all();
  } else {
    first = false;
    ++counters.exchanges;
    counters.messages_sent += step.flow.num_customers();
    counters.bytes_sent += step.flow.bytes_sent();
    // The host's rank comes first.
    step.flow.run(context.call->neighbours(), context.binding.bases_for(0), launch_all);
  }
  if (!step.exchange.empty()) step.exchange.run(context, queues);
  first = first && step.exchange.empty();
}

}  // namespace shardmesh
