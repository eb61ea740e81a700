#include "shardmesh/device/exec/steps.h"

#include <algorithm>
#include <deque>
#include <optional>

#include "shardmesh/core/contains.h"
#include "shardmesh/plan/lowering.h"
#include "shardmesh/plan/pooling.h"

namespace shardmesh {

/// What the steps are made from.
struct Steps::Script {
  struct Part {
    Rank rank;
    Reach reach;
    bool pooled;
  };

  const Session& session;
  const Arrangement& arrangement;
  std::optional<Pool> pool;
  std::vector<Part> parts;  // By local rank.
  int lanes = 1;

  // Only for slight rounds.
  std::optional<Plan> plan;
  ComponentViews views;
  std::vector<Steps> in_graphs;  // Only a Transfer is captured, and its runs take turns.
};

Steps::Steps(const Session& session, const Plan& plan, const Arrangement& arrangement,
             const ComponentViews& views, const Pool* pool) {
  // A group of a native collective that has only empty shards needs no communicator.
  if (!plan.native() && contains(arrangement.nccl_group, session.self())) {
    nccl_group_ = arrangement.nccl_group;
  }
  // The owners of windows learn all their duties before the first launch.
  const bool slight =
      plan.rounds().are_slight() && (pool == nullptr || pool->windows.hidden.empty());
  Script script{session, arrangement, pool != nullptr ? std::optional(*pool) : std::nullopt};
  Draft draft;
  for (const Rank& rank : plan.ranks()) {
    const bool pooled = pool != nullptr && rank == pool->rank;
    if (!pooled && rank.process != session.self()) continue;
    Reach& reach = script.parts.emplace_back(Script::Part{rank, {}, pooled}).reach;
    if (pooled) reach.first_foreign_base = pool->first_foreign_base;
    if (arrangement.uses_near && rank.kind == DeviceKind::kCpu) {
      reach.is_direct = [links = session.links(), rank](const Rank& peer) {
        return peer.kind == DeviceKind::kCpu &&
               links->map().are_neighbours(rank.process, peer.process);
      };
    }
    ranks_.push_back({session.memory_of(rank), plan.rounds().cap()});
    if (slight) continue;
    Schedule schedule = make_schedule(plan, rank, views, reach);
    script.lanes = schedule.lanes;
    ranks_.back().scratch_bytes = schedule.scratch_bytes;
    for (std::int64_t r = 0; r < std::ssize(schedule.rounds); ++r) {
      add_round(script, ranks_.size() - 1, r, std::move(schedule.rounds[r]), draft);
    }
  }
  finish(std::move(draft));
  // Passes through one window cannot overlap.
  two_lanes_ = script.lanes > 1 && duties_.empty();
  spans_own_gpus_ = pool != nullptr && pool->gpus.size() > 1;

  const auto is_gpu = [](const LocalRank& rank) { return rank.memory.is_gpu(); };
  const auto uses_own_gpus = [](const Step& step) { return step.exchange.uses_own_gpus(); };
  const bool sends_to_own_gpus = slight ? std::ranges::count_if(ranks_, is_gpu) > 1
                                        : std::ranges::any_of(steps_, uses_own_gpus);
  for (const LocalRank& rank : ranks_) {
    if (sends_to_own_gpus && is_gpu(rank) && !contains(own_gpus_, rank.memory.ordinal)) {
      own_gpus_.push_back(rank.memory.ordinal);
    }
  }
  if (!slight) return;
  script.plan = plan;
  script.views = views;
  script_ = std::make_shared<Script>(std::move(script));
}

void Steps::add_round(const Script& script, std::size_t rank, std::int64_t number, Round round,
                      Draft& draft) {
  const Script::Part& part = script.parts[rank];
  for (std::size_t s = 0; s < round.size(); ++s) {
    Stage& stage = round[s];
    Step& step = draft[{number, s}];
    step.lane = static_cast<int>(number % script.lanes);
    if (stage.collective && part.rank.kind == DeviceKind::kGpu)
      nccl_group_ = stage.collective->group;
    add_launches(step, rank, std::move(stage.ops),
                 part.pooled && script.pool ? &*script.pool : nullptr);
    if (!stage.offers.empty() || !stage.intakes.empty()) {
      step.flow = direct::Flow(std::move(stage.offers), std::move(stage.intakes),
                               direct::largest_record(script.arrangement.num_neighbours));
    }
    step.exchange.add(script.session, script.arrangement, rank, part.rank, stage);
  }
}

void Steps::finish(Draft draft) {
  for (auto& entry : draft) {
    Step& step = steps_.emplace_back(std::move(entry.second));
    step.exchange.finish();
    num_parts_ += static_cast<std::int64_t>(step.exchange.num_messages() + 4 * step.flow.size());
  }
}

std::int64_t Steps::program_bytes() const {
  std::int64_t bytes = 0;
  for (const Step& step : steps_) {
    for (const Launch& launch : step.launches)
      bytes += launch.program ? launch.program->host_bytes() : 0;
    for (const Ferry& ferry : step.ferries) bytes += ferry.host_bytes();
  }
  return bytes;
}

void Steps::add_launches(Step& step, std::size_t rank, std::vector<BoxOp> ops, const Pool* pool) {
  if (ranks_[rank].memory.is_gpu()) num_parts_ += std::ssize(ops);
  if (pool == nullptr) {
    if (!ops.empty()) step.launches.push_back({rank, ranks_[rank].memory, std::move(ops)});
    return;
  }
  if (!pool->on_host.empty()) return add_crossing(step, std::move(ops), *pool);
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

void Steps::add_crossing(Step& step, std::vector<BoxOp> ops, const Pool& pool) {
  std::map<std::pair<bool, bool>, std::vector<BoxOp>> by_ends;  // Whether each is on the host.
  for (BoxOp& op : ops) {
    const bool to_host = pool.on_host[op.destinations[0].address.base];
    const bool from_host = op.sources.empty() ? to_host : pool.on_host[op.sources[0].address.base];
    by_ends[{from_host, to_host}].push_back(std::move(op));
  }
  LocalRank& gpu = ranks_[0];
  for (auto& [ends, some] : by_ends) {
    if (ends.first == ends.second) {
      step.launches.push_back({0, ends.first ? Memory::host() : gpu.memory, std::move(some)});
      continue;
    }
    const Ferry& ferry =
        step.ferries.emplace_back(std::move(some), ends.first ? Bound::kForGpu : Bound::kForHost,
                                  gpu.memory, pool.max_scratch);
    gpu.scratch_bytes = std::max(gpu.scratch_bytes, ferry.scratch_bytes());
  }
}

void Steps::compile(Binding& binding, Pointers pointers) {
  for (Step& step : steps_) {
    for (Launch& launch : step.launches) {
      launch.program =
          backend(launch.memory)
              .compile(std::move(launch.ops), binding.bases_for(launch.rank), pointers);
    }
    for (Ferry& ferry : step.ferries) ferry.compile(binding.bases_for(0), pointers);
  }
}

void Steps::run(const RunContext& context, const Queues& queues, Gate* gate) const {
  if (spans_own_gpus_) queues.meet();
  // Odd rounds go on a second stream, where their packing overlaps the even rounds' exchange.
  queues.with_second_lane(two_lanes_ && !queues.capturing(), [&](const Queues& second) {
    bool first = true;
    for (const Step& step : steps_)
      run_step(step, context, step.lane == 1 ? second : queues, gate, first);
    if (script_) run_script(context, queues, gate);
  });
  if (spans_own_gpus_) queues.meet();
}

void Steps::run_script(const RunContext& context, const Queues& queues, Gate* gate) const {
  constexpr std::int64_t kRoundsAtOnce = 64;
  Script& script = *script_;
  const Plan& plan = script.plan.value();
  std::deque<Lowering> lowerings;
  for (const Script::Part& part : script.parts)
    lowerings.emplace_back(plan, part.rank, script.views, part.reach);
  bool first = true;
  for (std::int64_t start = 0; start < plan.rounds().size(); start += kRoundsAtOnce) {
    Steps some;
    some.ranks_ = ranks_;
    Draft draft;
    for (std::int64_t r = start; r < std::min(start + kRoundsAtOnce, plan.rounds().size()); ++r) {
      for (std::size_t k = 0; k < lowerings.size(); ++k)
        some.add_round(script, k, r, lowerings[k].round(r), draft);
    }
    some.finish(std::move(draft));
    some.compile(context.binding, Pointers::kFixed);
    try {
      for (const Step& step : some.steps_) run_step(step, context, queues, gate, first);
    } catch (...) {
      queues.mark();
      throw;
    }
    queues.mark();  // The programs' tables are freed once the queues have passed this.
    if (queues.capturing()) {
      script.in_graphs.push_back(std::move(some));
    } else {
      Buffer::collect();
    }
  }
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
      counters.count(&DeviceStats::launches);
      first = false;
    }
  };
  if (step.flow.empty()) {
    launch_all();
  } else {
    first = false;
    counters.count(&DeviceStats::exchanges);
    counters.count(&DeviceStats::messages_sent, step.flow.num_customers());
    counters.count(&DeviceStats::bytes_sent, step.flow.bytes_sent());
    // The host's rank comes first.
    step.flow.run(context.call->neighbours(), context.binding.bases_for(0), launch_all);
  }
  for (const Ferry& ferry : step.ferries) {
    counters.count(&DeviceStats::exchanges);
    counters.count(&DeviceStats::launches, ferry.num_launches());
    counters.count(&DeviceStats::messages_sent, ferry.num_copies());
    counters.count(&DeviceStats::bytes_sent, ferry.bytes_carried());
    ferry.run(context.session, context.binding.bases_for(0), queues);
  }
  if (!step.exchange.empty()) step.exchange.run(context, queues);
  first = first && step.exchange.empty();
}

}  // namespace shardmesh
