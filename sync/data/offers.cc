#include "shardmesh/sync/data/offers.h"

namespace shardmesh::sync {
namespace {

[[noreturn]] void refuse() {
  throw Timeout("it withdrew the version before the reading had ended; pull again");
}

}  // namespace

void Offer::check() const {
  if (withdrawn_) refuse();
}

std::shared_lock<std::shared_mutex> Offer::use() {
  check();  // Or a stream of users could keep `withdraw` waiting.
  std::shared_lock lock(users_);
  check();
  return lock;
}

void Offer::withdraw() {
  withdrawn_ = true;
  const std::lock_guard lock(users_);
}

void Offers::set(std::uint64_t id, Stage stage, std::shared_ptr<Offer> offer) {
  const std::lock_guard lock(mutex_);
  all_[id] = {stage, std::move(offer)};
  changed_.notify_all();
}

void Offers::withdraw_all_but(std::uint64_t id) {
  std::unique_lock lock(mutex_);
  auto ending = std::exchange(all_, {});
  all_.insert(ending.extract(id));
  changed_.notify_all();
  lock.unlock();
  for (const auto& entry : ending) {
    if (entry.second.second) entry.second.second->withdraw();
  }
}

std::shared_ptr<Offer> Offers::await(std::uint64_t id, Stage stage) {
  std::unique_lock lock(mutex_);
  const auto is_settled = [&] { return !all_.contains(id) || all_[id].first >= stage; };
  if (!changed_.wait_for(lock, std::chrono::milliseconds(100), is_settled)) return nullptr;
  if (!all_.contains(id)) refuse();
  return all_[id].second;
}

}  // namespace shardmesh::sync
