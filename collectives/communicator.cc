#include "shardmesh/collectives/communicator.h"

#include "shardmesh/collectives/program_order.h"
#include "shardmesh/collectives/store/store_link.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"

namespace shardmesh {

Communicator::Communicator(Links& links, Standing& standing) : links_(links), standing_(standing) {
  for (const std::int32_t peer : members()) {
    if (peer == links.self()) continue;
    const LinkKind kind = links.map().host_link(links.self(), peer);
    peers_[kind].push_back(peer);
    num_neighbours_ += kind == LinkKind::kSharedMemory ? 1 : 0;
  }
  neighbours_.emplace(standing, *links.doorway_, num_neighbours_);
  gpu_link_.emplace(*neighbours_, links.gpu_memory());
  if (standing.failed()) return;
  standing.set_hooks({[this] { return gpu_link_->error(); },
                      [this] { return links_.nccl_ ? links_.nccl_->error(standing_) : ""; },
                      [this] { abort_gpu_work(); }});
}

void Communicator::abort_gpu_work() {
  gpu_link_->abort();  // First, so that nothing delivers what NCCL leaves behind.
  if (links_.nccl_) links_.nccl_->abort(standing_);
}

HostLink* Communicator::host_link(LinkKind kind) {
  if (kind == LinkKind::kSharedMemory) return &*neighbours_;
  if (kind == LinkKind::kGloo) return gloo_.get();
  if (kind == LinkKind::kStore) {
    if (!store_) store_ = make_store_link(standing_, *links_.courier_, links_.session_);
    return store_.get();
  }
  if (!mpi_) {
    const std::int32_t task = links_.monitor().topology().clients[links_.self()].task;
    mpi_ = mpi::make_link(standing_, links_.session_, links_.self() - task);
  }
  return mpi_.get();
}

void Communicator::fail_in(const Operation& operation, const std::exception& error) const {
  if (links_.inherited()) return;
  const std::string_view what = error.what();
  standing_.fail(
      {Failure::Kind::kOther, fmt::format("{} failed in {}: {}", links_.name(links_.self()),
                                          operation.description, what.substr(0, what.find('\n')))});
  standing_.mark_reported();
}

void Communicator::decline(const Operation& operation, std::string_view reason) {
  const auto declined = std::make_shared<const Operation>(
      Operation{Hasher().add(operation.fingerprint).add_text("declined").value(), members(),
                fmt::format("{}, and was refused ({})", operation.description, reason)});
  const Turn turn(*this, declined);
  standing_.log_call(declined, /*links_confirm=*/false);
}

void Communicator::shrink_rings() {
  const std::unique_lock lock(turn_, std::try_to_lock);
  if (lock && neighbours_) neighbours_->shrink();
}

void Communicator::end_call(const Failure& why) {
  if (in_call_) standing_.fail(why);
  const std::lock_guard lock(turn_);
}

void Communicator::say_goodbye() {
  gpu_link_->leave();
  if (standing_.failed()) abort_gpu_work();
}

void Communicator::close() {
  const std::lock_guard lock(turn_);
  neighbours_->close();
  mpi_.reset();
  store_.reset();
  gloo_.reset();
}

Communicator::Turn::Turn(Communicator& communicator, const OperationPtr& operation)
    : communicator_(communicator), operation_(operation) {
  communicator.check_not_in_call();
  await_program_order();
  if (communicator.in_call_.exchange(true)) {
    communicator.standing_.fail(
        {Failure::Kind::kOther,
         fmt::format("on {}, one thread called {} while another was in a call with the same ranks, "
                     "so the calls overlap and may not match the peers'; give each thread a "
                     "channel of its own, or order the threads",
                     communicator.standing_.name(communicator.standing_.self()),
                     operation->description)});
    communicator.check();
  }
  try {
    communicator.turn_.lock();
  } catch (...) {
    communicator.in_call_ = false;
    throw;
  }
}

Communicator::Turn::~Turn() {
  communicator_.turn_.unlock();
  communicator_.in_call_ = false;
}

}  // namespace shardmesh
