#include "shardmesh/collectives/health/ledger.h"

#include <algorithm>
#include <unordered_map>

#include "shardmesh/collectives/status.pb.h"

namespace shardmesh {

void Ledger::add(OperationPtr operation, double time) {
  for (const std::int32_t member : operation->members) {
    if (member == self_ || peers_[member].read_by_them == UINT64_MAX) continue;
    peers_[member].mine.push_back({num_calls_, operation, time});
    match(member);
  }
  ++num_calls_;
  unread_.push_back(std::move(operation));
}

void Ledger::write(proto::Status& status) const {
  std::unordered_map<const Operation*, std::uint32_t> indices;
  status.set_first_call(num_calls_ - unread_.size());
  for (const OperationPtr& operation : unread_) {
    const auto [entry, added] = indices.try_emplace(operation.get(), indices.size());
    status.add_calls(entry->second);
    if (!added) continue;
    proto::Status::Operation* out = status.add_operations();
    out->set_fingerprint(operation->fingerprint);
    out->mutable_members()->Add(operation->members.begin(), operation->members.end());
    out->set_description(operation->description);
  }
  for (const Peer& peer : peers_) status.add_calls_read(peer.read_by_me);
}

bool Ledger::read(std::int32_t peer, const proto::Status& status) {
  Peer& state = peers_[peer];
  if (self_ < status.calls_read_size()) state.read_by_them = status.calls_read(self_);
  const auto all_have_read = [&](const Operation& operation, std::uint64_t number) {
    return std::all_of(operation.members.begin(), operation.members.end(), [&](std::int32_t m) {
      return m == self_ || peers_[m].read_by_them > number;
    });
  };
  while (!unread_.empty() && all_have_read(*unread_.front(), num_calls_ - unread_.size())) {
    unread_.pop_front();
  }

  // Calls before `first_call` that were never read here did not involve this process.
  const std::uint64_t end = status.first_call() + status.calls_size();
  if (end <= state.read_by_me) return false;
  std::vector<OperationPtr> shared;
  for (const auto& in : status.operations()) {
    const bool mine = std::binary_search(in.members().begin(), in.members().end(), self_);
    shared.push_back(
        mine ? std::make_shared<Operation>(Operation{in.fingerprint(), {}, in.description()})
             : nullptr);
  }
  for (auto number = std::max(state.read_by_me, status.first_call()); number < end; ++number) {
    const auto& operation = shared.at(status.calls(static_cast<int>(number - status.first_call())));
    if (operation) state.theirs.push_back(operation);
  }
  state.read_by_me = end;
  match(peer);
  return true;
}

void Ledger::forget(std::int32_t peer) { peers_[peer] = {.read_by_them = UINT64_MAX}; }

void Ledger::match(std::int32_t peer) {
  Peer& state = peers_[peer];
  for (; !state.mine.empty() && !state.theirs.empty(); ++state.shared_calls) {
    const OperationPtr& mine = state.mine.front().operation;
    if (mine->fingerprint != state.theirs.front()->fingerprint) {
      if (!mismatch_) mismatch_ = {peer, state.shared_calls, mine, state.theirs.front()};
      return;
    }
    state.mine.pop_front();
    state.theirs.pop_front();
  }
}

std::uint64_t Ledger::num_agreed() const {
  std::uint64_t agreed = num_calls_;
  for (const Peer& peer : peers_) {
    if (!peer.mine.empty()) agreed = std::min(agreed, peer.mine.front().number);
  }
  return agreed;
}

}  // namespace shardmesh
