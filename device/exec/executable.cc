#include "shardmesh/device/exec/executable.h"

#include <algorithm>
#include <map>

#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/device/exec/communicator_order.h"
#include "shardmesh/device/exec/component_index.h"
#include "shardmesh/device/worker.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {
namespace {

Side side_of(std::string_view operation, const World& world, const DTensorForm& form,
             const std::optional<Disguise>& disguise) {
  if (disguise) return {form.dtype, disguise->layout, disguise->placement};
  return {form.dtype, form.layout, world.bind(operation, form.layout.mesh())->placement};
}

bool has_gpu_ranks(const std::vector<Rank>& ranks) {
  return std::any_of(ranks.begin(), ranks.end(),
                     [](auto& r) { return r.kind == DeviceKind::kGpu; });
}

std::vector<std::int32_t> processes_of(const std::vector<Rank>& ranks) {
  std::vector<std::int32_t> processes;
  for (const Rank& rank : ranks) {
    if (processes.empty() || processes.back() != rank.process) processes.push_back(rank.process);
  }
  return processes;
}

/// One transport carries all of an operation's messages: NCCL if it involves a GPU and every
/// member has one, and else the host's.
bool goes_by_gpu(const Topology& topology, const std::vector<Rank>& ranks) {
  return has_gpu_ranks(ranks) && std::all_of(ranks.begin(), ranks.end(), [&](const Rank& rank) {
           return topology.clients[rank.process].has_gpu;
         });
}

}  // namespace

void Binding::use(const Queues& queues) const {
  if (queues.gpus().empty()) return;
  for (Buffer* buffer : read) buffer->use(queues[buffer->memory()], Access::kRead);
  for (Buffer* buffer : written) buffer->use(queues[buffer->memory()], Access::kWrite);
}

void Binding::abandon() const {
  for (Buffer* buffer : read) buffer->abandon();
  for (Buffer* buffer : written) buffer->abandon();
}

Executable::Executable(std::shared_ptr<const World> world, std::string operation,
                       std::span<const Request> requests, const PlanOptions& options)
    : world_(std::move(world)), name_(std::move(operation)) {
  const ProfilerRange range("plan", name_);
  std::vector<Move> moves;
  ComponentIndex components;
  const auto add = [&](const Request& request) {
    const DTensorForm& source = *request.source->form();
    recipes_.push_back(request.out != nullptr
                           ? nullptr
                           : std::make_shared<const Recipe>(name_, *world_, source.shape,
                                                            request.dtype, request.layout));
    const DTensorForm& result =
        request.out != nullptr ? *request.out->form() : *recipes_.back()->form();
    moves.push_back({source.shape, side_of(name_, *world_, source, request.from),
                     side_of(name_, *world_, result, request.to)});
    components.add(name_, *world_, source, moves.back().from, request.from);
    components.add(name_, *world_, result, moves.back().to, request.to);
    for (const DTensorForm::Component& component : result.components) {
      bytes_written_ += num_elements(component.form.shape) * size_of(result.dtype);
    }
  };
  for (std::size_t t = 0; t < requests.size(); ++t) {
    for_tensor(t, requests.size(), [&] { add(requests[t]); });
  }
  num_bases_ += components.size();

  Plan plan(moves, options, name_);
  find_members(plan);
  if (plan.native() && operation_) {
    Job& job = *world_->job();
    const std::lock_guard lock(job.mutex());
    const Transport& transport =
        carrier_.is_gpu() ? job.gpu_transport() : job.host_transport(group_);
    if (!transport.has_collectives()) {
      plan = Plan(moves, {.max_scratch = options.max_scratch, .native_collectives = false}, name_);
    }
  }
  trace_ = Trace(*world_, name_, plan);
  or_fail_job([&] { lay_out(plan, std::cref(components)); });
}

Executable::~Executable() = default;

void Executable::find_members(const Plan& plan) {
  const Topology topology = world_->topology(false);
  const std::vector<std::int32_t> members = processes_of(plan.ranks());
  if (!members.empty() && !topology.knows(members.back())) {
    fail(
        "{}: cannot move {}, because a mesh has devices that are unnamed or in a process that has "
        "not joined; call initialize in every process, and use create_mesh",
        name_, plan.summary());
  }
  if (members.size() < 2 || !std::binary_search(members.begin(), members.end(), topology.self)) {
    return;
  }
  if (goes_by_gpu(topology, plan.ranks())) carrier_ = Memory::gpu(world_->job()->gpu());
  // Refuses a missing transport now, before any rank sends.
  const std::lock_guard lock(world_->job()->mutex());
  carrier_.is_gpu() ? world_->job()->gpu_transport() : world_->job()->host_transport(members);
  memories_.push_back(carrier_);
  group_ = members;
  operation_ = std::make_shared<const Operation>(
      Operation{Hasher().add(plan.fingerprint()).add_text(name_).value(), members,
                fmt::format("{} of {}", name_, plan.summary())});
}

void Executable::lay_out(const Plan& plan, const ComponentViews& views) {
  std::map<std::pair<std::size_t, std::size_t>, Step> steps;  // By round and stage.
  for (const Rank& rank : plan.ranks()) {
    if (rank.process != world_->self()) continue;
    Schedule schedule = make_schedule(plan, rank, views);
    two_lanes_ = schedule.lanes > 1;
    for (std::size_t r = 0; r < schedule.rounds.size(); ++r) {
      for (std::size_t s = 0; s < schedule.rounds[r].size(); ++s) {
        Stage& stage = schedule.rounds[r][s];
        Step& step = steps[{r, s}];
        step.lane = static_cast<int>(r % schedule.lanes);
        if (stage.collective) group_ = stage.collective->group;
        if (!stage.ops.empty()) step.launches.push_back({ranks_.size(), std::move(stage.ops), {}});
        step.exchange.add(*world_, ranks_.size(), rank, stage);
      }
    }
    ranks_.push_back({world_->memory_of(rank), schedule.scratch_bytes});
    if (!contains(memories_, ranks_.back().memory)) memories_.push_back(ranks_.back().memory);
  }
  // A group of a native collective that has only empty shards needs no communicator.
  if (plan.native() && steps.empty()) group_.clear();

  constexpr std::int64_t kCostOfPart = 256;
  constexpr std::int64_t kBytesPerTableByte = 512;
  cost_ = kCostOfPart * static_cast<std::int64_t>(num_bases_ + 16) +
          bytes_written_ / kBytesPerTableByte;
  bool local_nccl = false;
  for (auto& entry : steps) {
    Step& step = steps_.emplace_back(std::move(entry.second));
    step.exchange.finish();
    local_nccl |= step.exchange.uses_local_nccl();
    cost_ += kCostOfPart * static_cast<std::int64_t>(step.exchange.size());
    for (const Launch& launch : step.launches) cost_ += kCostOfPart * std::ssize(launch.ops);
  }
  for (const Memory memory : memories_) {
    if (local_nccl && memory.is_gpu()) group_.push_back(memory.ordinal);
  }
}

std::int64_t Executable::scratch_bytes() const {
  std::int64_t bytes = 0;
  for (const LocalRank& rank : ranks_) bytes += rank.scratch_bytes;
  return bytes;
}

Binding Executable::bind(std::span<const Request> requests, Resources& resources,
                         const Queues& queues, std::vector<DTensor>& results) const {
  Binding binding;
  binding.bases.reserve(num_bases_);
  binding.bases.push_back(nullptr);
  const auto add = [&](const DTensor& tensor, std::vector<Buffer*>& buffers) {
    for (const DTensor::Storage& storage : tensor.storage()) {
      binding.bases.push_back(storage.data);
      if (buffers.empty() || buffers.back() != storage.buffer.get()) {
        buffers.push_back(storage.buffer.get());
      }
    }
  };
  for (std::size_t t = 0; t < requests.size(); ++t) {
    results.push_back(recipes_[t] ? recipes_[t]->allocate(resources.allocator, queues)
                                  : *requests[t].out);
    add(*requests[t].source, binding.read);
    add(results.back(), binding.written);
  }
  binding.scratch_bases.resize(ranks_.size());
  for (std::size_t r = 0; r < ranks_.size(); ++r) {
    if (ranks_[r].scratch_bytes == 0) continue;
    binding.scratch.push_back(std::make_unique<Buffer>(
        ranks_[r].memory, ranks_[r].scratch_bytes, resources.allocator, queues[ranks_[r].memory]));
    binding.scratch_bases[r] = binding.scratch.back()->data();
    binding.written.push_back(binding.scratch.back().get());
  }
  return binding;
}

void Executable::compile(Binding& binding, Pointers pointers) {
  const ProfilerRange range("compile", name_);
  for (Step& step : steps_) {
    for (Launch& launch : step.launches) {
      binding.bases[kScratchBase] = binding.scratch_bases[launch.rank];
      launch.program = backend(ranks_[launch.rank].memory)
                           .compile(std::move(launch.ops), binding.bases, pointers);
    }
  }
}

void Executable::run(Binding& binding, Resources& resources, const Queues& queues) const {
  const ProfilerRange range = trace_.run();
  resources.bytes_written += bytes_written_;
  try {
    operation_ ? run_in_job(binding, resources, queues) : run_alone(binding, resources, queues);
  } catch (...) {
    queues.mark();  // The buffers now know their earlier uses only through these queues.
    throw;
  }
}

void Executable::run_alone(Binding& binding, Resources& resources, const Queues& queues) const {
  RunContext context{*world_, resources, binding.bases, binding.scratch_bases, nullptr, {}};
  if (group_.empty()) return run_steps(context, binding, queues);
  static LongMutex turn;
  const std::lock_guard lock(turn);
  context.transport = &nccl::local_transport();
  context.transport->begin({}, group_);
  follow_other_communicators(group_, queues);
  run_steps(context, binding, queues);
}

void Executable::run_in_job(Binding& binding, Resources& resources, const Queues& queues) const {
  Job& job = *world_->job();
  Worker::await_turn();
  const std::lock_guard lock(job.mutex());
  Transport& transport =
      carrier_.is_gpu() ? job.gpu_transport() : job.host_transport(operation_->members);
  // A captured graph replays with no host call, so it cannot be counted in the order of calls.
  if (!queues.capturing()) job.monitor().announce(operation_, transport.confirms());
  // The job fails before the lock is let go, or another thread would use a transport in mid-call.
  const RunContext context{*world_,    resources, binding.bases, binding.scratch_bases,
                           &transport, carrier_};
  bool begun = false;
  try {
    or_fail_job([&] {
      if (!group_.empty() || !carrier_.is_gpu()) transport.begin(*operation_, group_);
      if (!group_.empty() && carrier_.is_gpu()) follow_other_communicators(group_, queues);
      begun = true;
      run_steps(context, binding, queues);
    });
  } catch (...) {
    // The transport must not touch memory that is then reused.
    if (begun) carrier_.is_gpu() ? job.settle_gpu_transport() : binding.abandon();
    throw;
  }
  // Results on the host can be read at once, so they must be known to be right.
  if (carrier_.is_gpu() && memories_.size() > 1) job.monitor().await_verdict();
}

void Executable::run_steps(const RunContext& context, Binding& binding,
                           const Queues& queues) const {
  // Odd rounds go on a second stream, where their packing overlaps the even rounds' exchange.
  const std::optional<Queues> side =
      two_lanes_ && !queues.capturing() ? std::optional(queues.fork()) : std::nullopt;
  try {
    for (const Step& step : steps_) {
      const Queues& lane = side && step.lane == 1 ? *side : queues;
      for (const Launch& launch : step.launches) {
        binding.bases[kScratchBase] = binding.scratch_bases[launch.rank];
        launch.program->run(binding.bases, lane[ranks_[launch.rank].memory]);
        ++context.resources.launches;
      }
      step.exchange.run(context, lane);
    }
  } catch (...) {
    if (side) queues.join(*side);
    throw;
  }
  if (side) queues.join(*side);
  queues.mark();
}

void Executable::fail_job(const std::exception& error) const {
  if (!operation_ || world_->job()->inherited()) return;
  Job& job = *world_->job();
  const std::string_view what = error.what();
  job.monitor().fail({Failure::Kind::kOther,
                      fmt::format("{} failed in {}: {}", rank_name(job.topology(), world_->self()),
                                  operation_->description, what.substr(0, what.find('\n')))});
  job.monitor().mark_reported();
}

}  // namespace shardmesh
