#include "shardmesh/collectives/health/call_log.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "shardmesh/collectives/status.pb.h"
#include "shardmesh/core/hash.h"

namespace shardmesh {

CallLog::CallLog(std::span<const std::int32_t> members, std::int32_t self) {
  const auto own =
      static_cast<std::size_t>(std::ranges::lower_bound(members, self) - members.begin());
  is_on_top_ = own < kBranches;
  if (!is_on_top_) partners_[members[own / kBranches - 1]] = {};
  for (std::size_t b = 0; b < std::min(kBranches, members.size()); ++b) {
    if (is_on_top_ && b != own) partners_[members[b]] = {};
    const std::size_t child = kBranches * (own + 1) + b;
    if (child < members.size()) partners_[members[child]] = {.is_child = true};
  }
}

std::vector<std::int32_t> CallLog::partners() const {
  std::vector<std::int32_t> all;
  for (const auto& entry : partners_) all.push_back(entry.first);
  return all;
}

void CallLog::add(OperationPtr operation) {
  fingerprint_ = Hasher().add(fingerprint_).add(operation->fingerprint).value();
  open_.push_back({std::move(operation)});
  ++version_;
}

void CallLog::agree(std::uint64_t count) {
  for (; agreed_ < count && !open_.empty(); ++agreed_, ++version_) open_.pop_front();
}

std::uint64_t CallLog::vouched_by_all(bool only_children) const {
  std::uint64_t least = count();
  for (const auto& [process, partner] : partners_) {
    if (partner.is_child || !only_children) least = std::min(least, partner.vouched);
  }
  return std::max(least, agreed_);
}

void CallLog::write(proto::Log& out) const {
  out.set_agreed(agreed_);
  out.set_agreed_below(vouched_by_all(/*only_children=*/true));
  std::unordered_map<std::uint64_t, std::uint32_t> indices;
  for (const Call& call : open_) {
    const auto [entry, added] = indices.try_emplace(call.operation->fingerprint, indices.size());
    out.add_calls(entry->second);
    if (!added) continue;
    proto::Log::Operation* operation = out.add_operations();
    operation->set_fingerprint(call.operation->fingerprint);
    operation->set_description(call.operation->description);
  }
  if (!dispute_) return;
  out.set_disputed(dispute_->number);
  if (const auto& names = dispute_->mine->names)
    *out.mutable_names() = {names->begin(), names->end()};
}

void CallLog::read(std::int32_t partner, const proto::Log& theirs) {
  Partner& state = partners_.at(partner);
  state.count = theirs.agreed() + theirs.calls_size();
  agree(theirs.agreed());
  std::uint64_t alike = agreed_;
  for (; alike < std::min(count(), state.count); ++alike) {
    const OperationPtr& mine = open_[alike - agreed_].operation;
    const auto& other = theirs.operations(
        static_cast<int>(theirs.calls(static_cast<int>(alike - theirs.agreed()))));
    if (mine->fingerprint == other.fingerprint()) continue;
    if (!dispute_) {
      dispute_ = {partner, alike + 1, mine, other.description()};
      ++version_;
    }
    if (dispute_->partner == partner && dispute_->number == theirs.disputed()) {
      dispute_->their_names.emplace(theirs.names().begin(), theirs.names().end());
    }
    break;
  }
  const std::uint64_t vouched = std::min(alike, theirs.agreed_below());
  if (vouched != std::exchange(state.vouched, vouched) && state.is_child) ++version_;
  if (is_on_top_) agree(vouched_by_all(/*only_children=*/false));
}

const CallLog::Call* CallLog::awaited_from(std::int32_t partner) const {
  const std::uint64_t made = std::max(partners_.at(partner).count, agreed_);
  return made < count() ? &open_[made - agreed_] : nullptr;
}

void CallLog::note_time(double now) {
  for (auto call = open_.rbegin(); call != open_.rend() && !call->since; ++call) call->since = now;
}

}  // namespace shardmesh
