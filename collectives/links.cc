#include "shardmesh/collectives/links.h"

#include <algorithm>

#include "shardmesh/collectives/channel.h"
#include "shardmesh/collectives/communicator.h"
#include "shardmesh/collectives/direct/in_place.h"
#include "shardmesh/collectives/health/watchdog.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {

Links::Links(const JobOptions& options, Membership membership)
    : map_(membership.topology, std::move(membership.meeting.members), membership.store != nullptr),
      monitor_(membership.topology, options.timeout, options.liveness.value_or(options.timeout),
               membership.store != nullptr),
      session_(membership.meeting.session),
      requests_to_meet_(membership.meeting.store_requests),
      framework_store_(std::move(membership.framework_store)) {
  const std::shared_ptr<Store>& store = membership.store;
  doorway_.emplace(map_, self(), std::move(membership.listener), session_);
  gpu_memory_ = std::make_shared<direct::GpuMemory>(*doorway_, gpu());
  if (store) courier_.emplace(store);
  watchdog_ = std::make_unique<Watchdog>(monitor_, store, session_);

  // Starting is a call of all processes, in a channel that no program can name by chance.
  Standing& starting = monitor_.standing(std::string(1, '\0'), monitor_.everyone());
  const std::vector<std::int32_t>& world = map_.nccl_world();
  const bool in_world = world.size() > 1 && contains(world, self()) && map_.nccl_can_join(world);
  if (store ? !map_.member(self()).gpus.empty() : in_world) {
    nccl_ = nccl::make_link(starting, gpu(),
                            {world, map_.member(0).nccl_id, options.nccl_communicator});
  }
  starting.log_call(
      std::make_shared<const Operation>(Operation{0, monitor_.everyone(), "initialize"}),
      /*links_confirm=*/false);
  starting.await_agreement();
  watchdog_->all_have_started();
}

Links::~Links() = default;

Communicator& Links::communicator(const std::vector<std::int32_t>& members) {
  // A forked child may have inherited the locks.
  if (inherited()) {
    fail(
        "a process forked from {} is not one of the job's ranks, so it cannot communicate; make "
        "the call in the parent",
        name(self()));
  }
  const std::string& channel = current_channel();
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Communicator>& found = communicators_[Standing::id_for(channel, members)];
  if (!found) found = std::make_unique<Communicator>(*this, monitor_.standing(channel, members));
  return *found;
}

LinkChoice Links::explain_host_link(std::int32_t peer) const {
  LinkChoice choice = map_.explain_host_link(self(), peer);
  if (choice.kind == LinkKind::kSharedMemory) {
    if (doorway_->reads_in_place(peer)) return {LinkKind::kInPlace, choice.reason};
    choice.reason += fmt::format(", but {}", direct::kReadsRefused);
  } else if (choice.kind == LinkKind::kGloo && !inherited()) {
    const std::lock_guard lock(mutex_);
    if (gloo_problem_.empty()) return choice;
    return {LinkKind::kStore, choice.reason + ", and Gloo could not connect: " + gloo_problem_};
  }
  return choice;
}

std::int64_t Links::store_requests() const {
  if (inherited()) return 0;
  const std::lock_guard lock(mutex_);
  return requests_to_meet_ + (watchdog_ ? watchdog_->store_requests() : 0);
}

void Links::wait(Marker& marker) {
  const auto reached = [&] { return marker.reached(); };
  inherited() ? wait_until(reached) : monitor_.wait_for_gpu(reached);
}

void Links::queue_receipt(std::uint32_t ticket, const QueuePtr& queue) {
  const std::shared_ptr<Receipts>& receipts = monitor_.receipts();
  if (receipts_on_gpu_ == nullptr) {
    receipts_on_gpu_ = gpu_memory_->expose(receipts, sizeof(Receipts));
  }
  const auto offset =
      reinterpret_cast<char*>(&receipts->slot(ticket)) - reinterpret_cast<char*>(receipts.get());
  const FlagOp write{FlagOp::Kind::kWrite, receipts_on_gpu_ + offset, ticket};
  gpu_memory_->sharing().queue_flags({&write, 1}, queue);
}

void Links::note_use_of_rings(Communicator& user) {
  constexpr std::size_t kMostKept = 8;
  const std::lock_guard lock(mutex_);
  if (!ring_users_.empty() && ring_users_.front() == &user) return;
  ring_users_.remove(&user);
  ring_users_.push_front(&user);
  if (ring_users_.size() <= kMostKept) return;
  ring_users_.back()->shrink_rings();
  ring_users_.pop_back();
}

void Links::check_not_in_call() {
  const std::lock_guard lock(mutex_);
  for (const auto& entry : communicators_) entry.second->check_not_in_call();
}

void Links::leave() {
  const Failure left{Failure::Kind::kOther, fmt::format("{} has shut down", name(self()))};
  std::vector<Communicator*> all;
  std::unique_lock lock(mutex_);
  for (const auto& entry : communicators_) all.push_back(entry.second.get());
  std::unique_ptr<Watchdog> watchdog = std::move(watchdog_);
  lock.unlock();
  for (Communicator* communicator : all) communicator->end_call(left);
  watchdog.reset();
  for (Communicator* communicator : all) communicator->say_goodbye();
  monitor_.close(left);

  // Another thread may have begun a call meanwhile, which has now failed.
  all.clear();
  lock.lock();
  for (const auto& entry : communicators_) all.push_back(entry.second.get());
  lock.unlock();
  for (Communicator* communicator : all) communicator->close();
  nccl_.reset();
  gpu_memory_->leave();
  doorway_->close();
  courier_.reset();
  framework_store_.reset();
}

}  // namespace shardmesh
