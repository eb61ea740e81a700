#include "shardmesh/device/exec/crew.h"

#include <algorithm>

#include "shardmesh/core/contains.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/plan/routes.h"

namespace shardmesh {
namespace {

using Seat = direct::GpuLink::Seat;

/// What the rest of the crew takes from this process, as messages would have carried it.
std::int64_t bytes_for_crew(const Plan& plan, const Arrangement& arrangement, std::int32_t self) {
  Dims by_move;
  std::int64_t total = 0;
  for (std::size_t t = 0; t < plan.num_tensors(); ++t) {
    if (plan.move_index(t) == by_move.size()) {
      std::int64_t& bytes = by_move.emplace_back();
      const Routes routes(plan.move(t), {self, DeviceKind::kGpu});
      for (const Task& task : routes.tasks()) {
        for (const Port& sink : routes.sinks(task)) {
          if (sink.is_message() && sink.peer.kind == DeviceKind::kGpu &&
              arrangement.crew.contains(sink.peer.process)) {
            bytes += task.part.size() * size_of(routes.message_dtype(task.stage));
          }
        }
      }
    }
    total += by_move[plan.move_index(t)];
  }
  return total;
}

class CrewGate final : public Gate {
 public:
  CrewGate(direct::GpuLink& link, const std::vector<Seat>& seats) : link_(link), seats_(seats) {}

  const std::uint32_t* before(std::span<const std::int32_t> owners, bool first,
                              const QueuePtr& queue) override {
    if (!first || !owners.empty()) link_.queue_gate(seats_, seats_of(owners), queue);
    return link_.guard();
  }

  void after(std::span<const std::int32_t> owners, const QueuePtr& queue) override {
    link_.queue_closing(seats_of(owners), /*windows=*/true, queue);
  }

 private:
  std::vector<Seat> seats_of(std::span<const std::int32_t> owners) const {
    std::vector<Seat> found;
    for (const std::int32_t owner : owners)
      found.push_back(*std::ranges::find(seats_, owner, &Seat::process));
    return found;
  }

  direct::GpuLink& link_;
  const std::vector<Seat>& seats_;
};

}  // namespace

Crew::Crew(const Executable& executable, const Plan& asked, const Plan& pooled)
    : executable_(executable) {
  const std::int32_t self = executable.session().self();
  for (const auto& [process, launcher] : executable.arrangement().crew) {
    if (process == launcher) launchers_.push_back(process);
  }
  for (const auto& [process, launcher] : executable.arrangement().crew) {
    if (process != self && (process == launcher || contains(launchers_, self))) {
      peers_.push_back(process);
    }
  }
  bytes_sent_ = bytes_for_crew(asked, executable.arrangement(), self);
  if (contains(launchers_, self)) plan_ = pooled;
  if (!launches() || launchers_.size() > 1) {
    loan_.emplace(executable, asked.options().max_scratch.value_or(kDefaultMaxScratch));
  }
}

// All take the launchers in one order, twice, so no two wait for each other. A process queues its
// signal before it posts, and its waits only once nothing is left that a peer needs from its host.
void Crew::run(const RunContext& context, const Queues& queues) {
  Links& links = context.call->links();
  direct::GpuLink& link = context.call->gpu_link();
  const QueuePtr& queue = queues[Memory::gpu(links.gpu())];
  const auto entered = link.enter(peers_, queue);
  if (loan_) loan_->prepare(context, queues);
  const bool only_lends = launchers_.size() == 1 && loan_ && !loan_->has_window();
  for (const std::int32_t launcher : launchers_) {
    if (launcher == links.self()) {
      gather_posts(context);
      continue;
    }
    link.memory().share(launcher, loan_->exports());
    link.queue_as_owner(loan_->seat_at(launcher), /*signal=*/true, /*wait=*/only_lends, queue);
    link.post(loan_->seat_at(launcher), context.call->fingerprint(), loan_->words());
  }
  for (const std::int32_t launcher : launchers_) {
    if (launcher == links.self()) {
      launch(context, queues);
    } else if (loan_->has_window()) {
      loan_->do_duties(launcher, context, queue);
    }
  }
  for (const std::int32_t launcher : launchers_) {
    if (launcher == links.self() || only_lends) continue;
    link.queue_as_owner(loan_->seat_at(launcher), /*signal=*/false, /*wait=*/true, queue);
  }
  if (loan_) loan_->end_run();
  context.resources.count(&DeviceStats::bytes_sent, bytes_sent_);
  count_carried(LinkKind::kCudaIpc, bytes_sent_);
  if (!launches()) executable_.steps()->run(context, queues);  // For its host memory.
}

void Crew::gather_posts(const RunContext& context) {
  Links& links = context.call->links();
  std::vector<void*>& bases = context.binding.bases();
  bases.resize(executable_.components().num_bases());
  seats_.clear();
  for (const auto& member : executable_.arrangement().crew) {
    const std::int32_t owner = member.first;
    if (owner == links.self()) continue;
    Post& post = posts_[owner];
    seats_.push_back(
        context.call->gpu_link().await_post(owner, context.call->fingerprint(), post.words()));
    const auto add = [&](std::int64_t address) {
      bases.push_back(address > 0 ? context.call->gpu_link().memory().translate(owner, address)
                                  : nullptr);
    };
    add(post.window_address());
    for (const std::int64_t address : post.addresses()) add(address);
  }
}

// The peers' bases follow this process's own: for each peer its window, and then its components.
Steps Crew::lower(Memory gpu) {
  const Arrangement& arrangement = executable_.arrangement();
  const ComponentIndex& own = executable_.components();
  const std::int32_t self = executable_.session().self();
  auto next = static_cast<std::int32_t>(own.num_bases());
  Pool pool{
      arrangement.pools.at({self, DeviceKind::kGpu}), {{self, gpu}}, std::vector(next, self), next};
  std::map<ComponentIndex::Key, std::pair<std::int32_t, Dims>> foreign;
  for (auto& [owner, post] : posts_) {
    pool.windows.by_owner[owner] = {next++, post.window_bytes()};
    const std::int64_t* address = post.addresses().data();
    for (Post::Component& component : post.components()) {
      if (*address++ == Post::kHidden) pool.windows.hidden[next] = {owner, component.base};
      foreign[component.key] = {next++, std::move(component.strides)};
    }
    pool.gpu_of_base.resize(next, arrangement.crew.at(owner));
  }
  if (launchers_.size() == 1) pool.gpu_of_base.clear();
  const auto views = [&own, foreign = std::move(foreign)](std::size_t move, SideIndex side,
                                                          std::int64_t position) {
    const auto found = foreign.find(own.key(move, side, position));
    if (found == foreign.end()) return own(move, side, position);
    return ComponentView{found->second.first, &found->second.second};
  };
  return {executable_.session(), *plan_, arrangement, views, &pool};
}

Crew::Attachment& Crew::attach(const RunContext& context, const Queues& queues) {
  Hasher form;
  for (auto& entry : posts_) form.add(entry.second.form());
  const bool fixed = executable_.pointers() == Pointers::kFixed;
  std::vector<void*>& bases = context.binding.bases();
  bases[kScratchBase] = nullptr;
  auto found = std::ranges::find_if(attachments_, [&](const Attachment& known) {
    return known.form == form.value() && (!fixed || known.bases == bases);
  });
  // A Transfer's older ones may have addresses of staging memory that it no longer uses.
  if (found != attachments_.end() && (!fixed || found == attachments_.begin())) {
    attachments_.splice(attachments_.begin(), attachments_, found);
    context.binding.stage(found->steps, context.resources, queues);
    return *found;
  }

  const ProfilerRange range("compile", executable_.name());
  Attachment fresh{form.value(), fixed ? bases : std::vector<void*>(),
                   lower(Memory::gpu(context.call->links().gpu()))};
  context.binding.stage(fresh.steps, context.resources, queues);
  fresh.steps.compile(context.binding, executable_.pointers());
  for (const auto& [owner, duties] : fresh.steps.duties()) fresh.duties[owner] = encode(duties);
  constexpr int kMostKept = 3;
  int room = fixed ? 0 : kMostKept;
  attachments_.remove_if([&](const Attachment& old) { return !old.in_graph && room-- <= 0; });
  return attachments_.emplace_front(std::move(fresh));
}

void Crew::launch(const RunContext& context, const Queues& queues) {
  Links& links = context.call->links();
  direct::GpuLink& link = context.call->gpu_link();
  const QueuePtr& queue = queues[Memory::gpu(links.gpu())];
  Attachment& attachment = attach(context, queues);
  attachment.in_graph = attachment.in_graph || queues.capturing();
  for (auto& [owner, post] : posts_) {
    if (post.window_bytes() > 0) link.send(owner, attachment.duties[owner]);
  }
  const Steps& steps = attachment.steps;
  if (!steps.nccl_group().empty()) context.call->open_nccl(steps.nccl_group());
  link.queue_opening(seats_, queue);
  CrewGate gate(link, seats_);
  steps.run(context, queues, &gate);
  link.queue_closing(seats_, /*windows=*/false, queue);
}

}  // namespace shardmesh
