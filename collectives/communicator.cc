#include "shardmesh/collectives/communicator.h"

#include <algorithm>

#include "shardmesh/collectives/program_order.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {

Communicator::Communicator(Links& links, const std::vector<std::int32_t>& members)
    : links_(links), standing_(links.monitor().standing(members)) {
  for (const std::int32_t peer : members) {
    if (peer == links.self()) continue;
    const LinkKind kind = links.map().host_link(links.self(), peer);
    peers_[kind].push_back(peer);
    if (kind == LinkKind::kSharedMemory) turns_.push_back(&links.near_turn(peer));
  }
  num_neighbours_ = turns_.size();
  if (num_neighbours_ + 1 < members.size()) turns_.push_back(&links.far_turn());
}

void Communicator::refuse_child(const Links& links) {
  fail(
      "a process forked from {} is not one of the job's ranks, so it cannot communicate; make the "
      "call in the parent",
      links.name(links.self()));
}

void Communicator::check() const {
  if (links_.inherited()) refuse_child(links_);
  links_.monitor().check(standing_);
}

void Communicator::fail_in(const Operation& operation, const std::exception& error) const {
  Monitor& monitor = links_.monitor();
  if (links_.inherited()) return;
  const std::string_view what = error.what();
  // The members of a communicator that has failed are not waiting for this call.
  if (!monitor.failed(standing_)) {
    monitor.fail({Failure::Kind::kOther,
                  fmt::format("{} failed in {}: {}", links_.name(links_.self()),
                              operation.description, what.substr(0, what.find('\n')))},
                 &standing_);
  }
  if (monitor.failed()) monitor.mark_reported();
}

Communicator::Call::Call(Communicator& communicator, const OperationPtr& operation, Uses uses)
    : communicator_(communicator),
      links_(communicator.links_),
      operation_(*operation),
      uses_(uses) {
  if (links_.inherited()) refuse_child(links_);
  await_program_order();
  turns_.reserve(communicator.turns_.size() + 1);
  for (LongMutex* turn : communicator.turns_) turns_.emplace_back(*turn);
  if (uses.gpu) turns_.emplace_back(links_.gpu_turn());
  const bool all_greeted = std::ranges::all_of(communicator.peers_, [&](const auto& entry) {
    return entry.first == LinkKind::kSharedMemory ? uses.near
                                                  : uses.far && entry.first == LinkKind::kMpi;
  });
  links_.monitor().begin_call(communicator.standing_, uses.captured ? nullptr : operation,
                              all_greeted);
}

Communicator::Call::~Call() {
  using enum Monitor::Leaves;
  links_.monitor().end_call(communicator_.standing_, uses_.captured ? kGraph
                                                     : uses_.gpu    ? kQueuedWork
                                                                    : kNothing);
}

void Communicator::Call::greet() {
  for (const auto& [kind, peers] : communicator_.peers_) {
    if (!(kind == LinkKind::kSharedMemory ? uses_.near : uses_.far)) continue;
    if (kind != LinkKind::kGloo) {
      links_.host(kind).greet(operation_, peers);
      continue;
    }
    const auto& members = communicator_.members();
    HostLink* gloo = links_.gloo().among(members, [&](const std::string& problem) {
      return consult(members, problem, [](const std::vector<std::string>& problems) {
        return *std::ranges::max_element(problems);
      });
    });
    (gloo != nullptr ? *gloo : links_.host(LinkKind::kStore)).greet(operation_, peers);
    gloo_ = gloo;
  }
}

LinkKind Communicator::Call::host_link(std::int32_t peer) const {
  const LinkKind kind = links_.map().host_link(links_.self(), peer);
  return kind == LinkKind::kGloo && gloo_ == nullptr ? LinkKind::kStore : kind;
}

// All processes take the links in one order, and each link's part is complete in itself.
void Communicator::Call::exchange(std::span<const Wire> sends, std::span<const Wire> receives) {
  std::map<LinkKind, std::pair<std::vector<Wire>, std::vector<Wire>>> by_link;
  for (const Wire& wire : sends) by_link[host_link(wire.peer)].first.push_back(wire);
  for (const Wire& wire : receives) by_link[host_link(wire.peer)].second.push_back(wire);
  for (const auto& [kind, wires] : by_link) {
    (kind == LinkKind::kGloo ? *gloo_ : links_.host(kind)).exchange(wires.first, wires.second);
  }
}

nccl::JobLink& Communicator::Call::open_nccl(const std::vector<std::int32_t>& group,
                                             const QueuePtr& queue) {
  nccl::JobLink& link = links_.nccl();
  link.begin(group, queue, [&](const std::string& message, const Answer& answer) {
    links_.monitor().await_agreement();  // The host links were not greeted.
    return consult(group, message, answer);
  });
  return link;
}

}  // namespace shardmesh
