#include "shardmesh/collectives/gloo/gloo_link.h"

#include <algorithm>

#include "shardmesh/collectives/background.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"

namespace shardmesh {
namespace {

int rank_in(const std::vector<std::int32_t>& members, std::int32_t process) {
  return static_cast<int>(std::ranges::lower_bound(members, process) - members.begin());
}

/// Gloo's waits cannot be interrupted, so they run on another thread while the caller watches.
class GlooLink final : public HostLink {
 public:
  GlooLink(std::shared_ptr<Monitor> monitor, std::vector<std::int32_t> members,
           std::shared_ptr<GlooGroup> group)
      : monitor_(std::move(monitor)), members_(std::move(members)), group_(std::move(group)) {}

  void greet(const Operation& operation, std::span<const std::int32_t> peers) override {
    const auto heard =
        std::make_shared<std::vector<std::uint64_t>>(peers.size() + 1, operation.fingerprint);
    std::vector<Wire> sends;
    std::vector<Wire> receives;
    for (std::size_t p = 0; p < peers.size(); ++p) {
      sends.push_back({peers[p], &heard->back(), sizeof(std::uint64_t)});
      receives.push_back({peers[p], &(*heard)[p], sizeof(std::uint64_t)});
    }
    pass(sends, receives, heard);
    for (std::size_t p = 0; p < peers.size(); ++p) {
      if ((*heard)[p] == operation.fingerprint) continue;
      monitor_->disagree(operation, rank_name(monitor_->topology(), peers[p]));
    }
  }

  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override {
    pass(sends, receives, nullptr);
  }

 private:
  std::vector<GlooGroup::Message> messages(std::span<const Wire> wires) const {
    std::vector<GlooGroup::Message> all;
    for (const Wire& wire : wires) {
      if (wire.bytes > 0) all.push_back({rank_in(members_, wire.peer), wire.data, wire.bytes});
    }
    return all;
  }

  void pass(std::span<const Wire> sends, std::span<const Wire> receives,
            const std::shared_ptr<void>& memory) {
    std::future<void> passed =
        in_background([group = group_, out = messages(sends), in = messages(receives), memory] {
          group->exchange(out, in);
        });
    try {
      monitor_->wait("data from Gloo", [&] { return is_ready(passed); });
    } catch (...) {
      // The thread must not outlive the interpreter that the group may call.
      group_->cancel();
      passed.wait_for(std::chrono::seconds(2));
      throw;
    }
    try {
      passed.get();
    } catch (const CommunicationError& error) {
      monitor_->blame(error.what());
    }
  }

  std::shared_ptr<Monitor> monitor_;
  std::vector<std::int32_t> members_;
  std::shared_ptr<GlooGroup> group_;
};

}  // namespace

GlooLinks::GlooLinks(std::shared_ptr<Monitor> monitor, std::shared_ptr<GlooStore> store,
                     std::uint64_t session)
    : monitor_(std::move(monitor)), store_(std::move(store)), session_(session) {}

HostLink* GlooLinks::among(const std::vector<std::int32_t>& members, const Vote& vote) {
  if (const auto found = groups_.find(members); found != groups_.end()) return found->second.get();
  // All have arrived after this, so a connection that takes long is one that cannot be made.
  monitor_->await_agreement();
  constexpr double kLongestConnection = 30;
  std::future<std::shared_ptr<GlooGroup>> connected = in_background(
      [store = store_, rank = rank_in(members, monitor_->topology().self),
       size = static_cast<int>(members.size()),
       name = fmt::format("gloo.{:x}", Hasher().add(session_).add_all(members).value()),
       timeout = std::min(monitor_->timeout() / 4, kLongestConnection)] {
        return store->connect(name, rank, size, timeout);
      });
  monitor_->wait("Gloo to connect the ranks", [&] { return is_ready(connected); });
  std::shared_ptr<GlooGroup> group;
  std::string problem;
  try {
    group = connected.get();
  } catch (const CommunicationError& error) {
    problem = error.what();
  }
  problem = vote(problem);
  std::unique_ptr<HostLink>& link = groups_[members];
  if (problem.empty()) {
    link = std::make_unique<GlooLink>(monitor_, members, std::move(group));
  } else {
    const std::lock_guard lock(mutex_);
    problem_ = problem;
  }
  return link.get();
}

std::string GlooLinks::problem() const {
  const std::lock_guard lock(mutex_);
  return problem_;
}

void GlooLinks::leave() {
  groups_.clear();
  store_ = nullptr;
}

}  // namespace shardmesh
