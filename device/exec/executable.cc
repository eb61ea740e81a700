#include "shardmesh/device/exec/executable.h"

#include <algorithm>
#include <unordered_map>

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/device/exec/crew.h"
#include "shardmesh/device/exec/moves.h"
#include "shardmesh/device/exec/own_pools.h"
#include "shardmesh/plan/pooling.h"

namespace shardmesh {
namespace {

bool is_from_gpu_to_gpu(const Move& move) {
  return !move.fills() && move.from.placement[0].rank.kind == DeviceKind::kGpu &&
         move.to.placement[0].rank.kind == DeviceKind::kGpu;
}

std::vector<Move> in_pools(std::vector<Move> moves, const std::map<Rank, Rank>& pools) {
  std::unordered_multimap<std::uint64_t, std::pair<Placement, Placement>> known;
  for (Move& move : moves) {
    for (Placement* placement : {&move.from.placement, &move.to.placement}) {
      const auto [first, last] = known.equal_range(placement->hash());
      auto found = std::find_if(first, last, [&](auto& k) { return k.second.first == *placement; });
      if (found == last) {
        found =
            known.emplace(placement->hash(), std::pair(*placement, pool_ranks(*placement, pools)));
      }
      *placement = found->second.second;
    }
  }
  return moves;
}

}  // namespace

Executable::Executable(std::shared_ptr<const Session> session, std::string name,
                       std::span<const Request> requests, const Options& options)
    : session_(std::move(session)),
      name_(std::move(name)),
      names_(options.plan.names),
      pointers_(options.pointers) {
  const ProfilerRange range("plan", name_);
  const std::vector<Move> moves = list_moves(requests);
  // Ranks compare the plan that they were asked for. The one that runs also suits their links.
  const Plan asked = plan_as_asked(moves, options.plan);
  find_members(asked, moves);
  std::optional<Pool> own_pool;
  if (options.pools_own_gpus) own_pool = pool_own_gpus(*session_, asked, components_, arrangement_);
  if (!own_pool)
    own_pool = pool_across_bus(*session_, asked, bytes_written_, components_, arrangement_);
  std::optional<Plan> suited;
  if (!arrangement_.pools.empty() || (asked.native() && !arrangement_.has_collectives)) {
    PlanOptions plain = options.plan;
    plain.native_collectives = false;
    suited.emplace(in_pools(moves, arrangement_.pools), plain, name_);
  }
  const Plan& plan = suited ? *suited : asked;
  trace_ = Trace(*session_, name_, asked, own_pool && !own_pool->on_host.empty() ? asked : plan,
                 arrangement_);

  or_fail([&] {
    if (!arrangement_.crew.empty()) crew_ = std::make_unique<Crew>(*this, asked, plan);
    if (crew_ && crew_->launches()) return;
    steps_.emplace(*session_, plan, arrangement_, std::cref(components_),
                   own_pool ? &*own_pool : nullptr);
  });
}

Executable::~Executable() = default;

std::vector<Move> Executable::list_moves(std::span<const Request> requests) {
  const bool has_views = std::ranges::any_of(
      requests, [](const Request& request) { return request.source.mosaic || request.out.mosaic; });
  std::vector<Move> moves;
  for (std::size_t t = 0; t < requests.size(); ++t) {
    for_tensor(t, requests.size(), [&] {
      const std::size_t first = moves.size();
      add_moves(requests[t], moves);
      // The plan checks them too, but would number the moves and not the requests.
      for (std::size_t m = first; has_views && m < moves.size(); ++m) moves[m].check(name_);
    });
  }
  return moves;
}

void Executable::add_moves(const Request& request, std::vector<Move>& moves) {
  if (request.has_quantized())
    fail("{}: it takes no quantised tensor; pass its codes or its scales", name_);
  const auto add = [&](const std::shared_ptr<const DTensorForm>& form, BoundEnd& end) {
    const auto bound = session_->bind(name_, form->layout.mesh());
    const Placement& placement = request.alone ? bound->own : bound->placement;
    components_.add(name_, *session_, form, placement);
    for (const DTensorForm::Component& component : form->components) touch(component.form.memory);
    end.tensors.push_back({form->shape, {form->dtype, form->layout, placement}});
  };
  BoundEnd from{.mosaic = request.source.mosaic.get()};
  BoundEnd to{.mosaic = request.out.mosaic.get()};
  const auto& recipe = recipes_.emplace_back(
      request.allocates() ? std::make_unique<const Recipe>(name_, *session_, request.source.shape(),
                                                           request.dtype, request.layout)
                          : nullptr);
  const std::int64_t sources = components_.num_tensors();
  for (const DTensor& tensor : request.source.tensors) add(tensor.form(), from);
  const std::int64_t outs = components_.num_tensors();
  for (const DTensor& tensor : request.out.tensors) add(tensor.form(), to);
  if (recipe) add(recipe->form(), to);

  std::int64_t elements = 0;
  if (!request.out.mosaic) {
    for (const auto& component :
         (recipe ? recipe->form() : request.out.tensors[0].form())->components) {
      elements += num_elements(component.form.shape);
    }
  }
  for (Leg& leg : legs_between(name_, std::move(from), std::move(to))) {
    components_.add_move((leg.move.fills() ? outs : sources) + static_cast<std::int64_t>(leg.from),
                         outs + static_cast<std::int64_t>(leg.to));
    if (request.out.mosaic) {
      elements +=
          elements_written(leg.move, session_->bind(name_, leg.move.to.layout.mesh())->positions);
    }
    moves.push_back(std::move(leg.move));
  }
  bytes_written_ += elements * size_of(request.dtype);
}

Plan Executable::plan_as_asked(const std::vector<Move>& moves, const PlanOptions& options) {
  try {
    return Plan(moves, options, name_);
  } catch (const InvalidArgument&) {
    if (options.max_scratch.value_or(-1) < 0) throw;
    // A pool stages for all its ranks, so the cap that the error suggests must be enough for that
    // too.
    const PlanOptions free{.max_scratch = INT64_MAX, .native_collectives = false};
    const Plan apart(moves, free, name_);
    find_members(apart, moves);
    const Plan pooled(in_pools(moves, arrangement_.pools), free, name_);
    check_scratch(name_, options.max_scratch.value_or(0),
                  std::max(apart.least_scratch(), pooled.least_scratch()));
    throw;
  }
}

void Executable::touch(Memory memory) {
  if (!contains(memories_, memory)) memories_.push_back(memory);
}

void Executable::find_members(const Plan& plan, const std::vector<Move>& moves) {
  std::vector<std::int32_t> members;
  for (const Rank& rank : plan.ranks()) {
    if (members.empty() || members.back() != rank.process) members.push_back(rank.process);
    if (rank.process == session_->self()) touch(session_->memory_of(rank));
  }
  if (!members.empty() && members.back() >= std::ssize(session_->clients())) {
    fail(
        "{}: cannot move {}, because a mesh has devices that are unnamed or in a process that has "
        "not joined; call initialize in every process, and use create_mesh",
        name_, plan.summary());
  }
  if (members.size() < 2 || !contains(members, session_->self())) return;

  // Refuses a missing link now, before any rank sends.
  const Links& links = *session_->links();
  session_->communicator(members).check();
  arrangement_ = links.map().arrange(plan.ranks(), std::ranges::any_of(moves, is_from_gpu_to_gpu),
                                     links.self());
  if (contains(arrangement_.nccl_group, links.self())) touch(Memory::gpu(links.gpu()));
  operation_ = std::make_shared<const Operation>(
      Operation{Hasher().add(plan.fingerprint()).add_text(name_).value(), members,
                fmt::format("{} of {}", name_, plan.summary()), names_});
}

void Executable::compile(Binding& binding) {
  const ProfilerRange range("compile", name_);
  if (steps_) steps_->compile(binding, pointers_);
}

std::int64_t Executable::cost() const {
  constexpr std::int64_t kCostOfPart = 256;
  constexpr std::int64_t kBytesPerTableByte = 512;
  const std::int64_t own =
      kCostOfPart * (std::ssize(components_.entries()) + 16 + (steps_ ? steps_->num_parts() : 0)) +
      bytes_written_ / kBytesPerTableByte + (steps_ ? steps_->program_bytes() : 0);
  return steps_ ? own : own * std::ssize(arrangement_.crew);
}

}  // namespace shardmesh
