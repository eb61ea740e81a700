#include "shardmesh/collectives/links.h"

#include <algorithm>
#include <numeric>

#include "shardmesh/collectives/direct/in_place.h"
#include "shardmesh/collectives/health/watchdog.h"
#include "shardmesh/collectives/store/store_link.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {

Links::Links(const JobOptions& options, Membership membership) {
  const Topology& topology = membership.topology;
  const std::shared_ptr<Store>& store = membership.store;
  const std::uint64_t session = membership.meeting.session;
  const std::string nccl_id = membership.meeting.members[0].nccl_id;
  map_ = LinkMap(topology, std::move(membership.meeting.members), store != nullptr);
  monitor_ = std::make_shared<Monitor>(topology, options.timeout, store != nullptr);
  // Starting is a call of all processes, so it fails if any is lost.
  std::vector<std::int32_t> everyone(topology.clients.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  Standing& starting = monitor_->standing(everyone);
  monitor_->begin_call(starting, nullptr, /*confirmed=*/true);

  neighbours_ = std::make_unique<direct::Neighbours>(monitor_, map_, membership.listener, session);
  for (auto& [process, neighbour] : neighbours_->all()) {
    near_turns_.try_emplace(process);
    reads_in_place_[process] = neighbour.in.state().reads_in_place;
  }
  gpu_link_ = std::make_shared<direct::GpuLink>(monitor_, *neighbours_, gpu());
  const std::vector<std::int32_t>& world = map_.nccl_world();
  const bool in_world = world.size() > 1 && contains(world, self()) && map_.nccl_can_join(world);
  if (store ? !map_.member(self()).gpus.empty() : in_world) {
    nccl_ = nccl::make_link(monitor_, gpu(), {world, nccl_id, options.nccl_communicator});
  }
  watchdog_ = std::make_unique<Watchdog>(
      monitor_, store, session,
      Watchdog::Hooks{[pool = gpu_link_, nccl = nccl_] {
                        const std::string error = pool->error();
                        return error.empty() && nccl ? nccl->error() : error;
                      },
                      [pool = gpu_link_, nccl = nccl_] {
                        pool->abort();  // First, so that nothing delivers what NCCL leaves behind.
                        if (nccl) nccl->abort();
                      }});

  if (map_.has_mpi(self())) mpi_ = mpi::make_link(monitor_, self() - topology.clients[self()].task);
  // MPI's store keeps a copy of each value on every rank, so it carries no data.
  if (store && (!map_.member(self()).has_mpi || store != mpi::store())) {
    store_ = make_store_link(monitor_, store, session);
  }
  gloo_ =
      std::make_unique<GlooLinks>(monitor_, std::dynamic_pointer_cast<GlooStore>(store), session);
  monitor_->end_call(starting, Monitor::Leaves::kNothing);
}

Links::~Links() = default;

HostLink& Links::host(LinkKind kind) const {
  if (kind == LinkKind::kSharedMemory) return *neighbours_;
  return kind == LinkKind::kMpi ? *mpi_ : *store_;
}

LinkChoice Links::explain_host_link(std::int32_t peer) const {
  LinkChoice choice = map_.explain_host_link(self(), peer);
  if (choice.kind == LinkKind::kSharedMemory) {
    if (reads_in_place_.at(peer)) return {LinkKind::kInPlace, choice.reason};
    choice.reason += fmt::format(", but {}", direct::kReadsRefused);
  } else if (const std::string problem = gloo_->problem();
             choice.kind == LinkKind::kGloo && !problem.empty()) {
    return {LinkKind::kStore, choice.reason + ", and Gloo could not connect: " + problem};
  }
  return choice;
}

void Links::wait(Marker& marker) const {
  monitor_->wait("work on its GPU", [&] { return marker.reached(); });
  if (const std::string error = gpu_link_->error(); !error.empty()) monitor_->blame(error);
}

std::vector<LongMutex*> Links::all_turns() {
  std::vector<LongMutex*> turns;
  for (auto& entry : near_turns_) turns.push_back(&entry.second);
  turns.insert(turns.end(), {&far_turn_, &gpu_turn_});
  return turns;
}

void Links::check_not_in_call() {
  for (const LongMutex* turn : all_turns()) turn->check_not_held();
}

void Links::leave() {
  const Failure left{Failure::Kind::kOther, fmt::format("{} has shut down", name(self()))};
  std::vector<std::unique_lock<LongMutex>> turns;
  for (LongMutex* turn : all_turns()) {
    if (turns.emplace_back(*turn, std::try_to_lock)) continue;
    monitor_->fail(left);  // Another thread is in a call, which this ends.
    turns.back().lock();
  }
  watchdog_.reset();
  nccl_.reset();
  gpu_link_->leave();
  gloo_->leave();
  mpi_.reset();
  store_.reset();
  neighbours_.reset();
  monitor_->fail(left);
}

}  // namespace shardmesh
