#include "shardmesh/collectives/gloo/gloo_link.h"

#include <algorithm>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/health/monitor.h"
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
  GlooLink(Standing& standing, std::shared_ptr<GlooGroup> group)
      : standing_(standing), group_(std::move(group)) {}

  void greet(std::uint64_t fingerprint, std::span<const std::int32_t> peers) override {
    const auto heard = std::make_shared<std::vector<std::uint64_t>>(peers.size() + 1, fingerprint);
    std::vector<Wire> sends;
    std::vector<Wire> receives;
    for (std::size_t p = 0; p < peers.size(); ++p) {
      sends.push_back({peers[p], &heard->back(), sizeof(std::uint64_t)});
      receives.push_back({peers[p], &(*heard)[p], sizeof(std::uint64_t)});
    }
    pass(sends, receives, heard);
    for (std::size_t p = 0; p < peers.size(); ++p) {
      if ((*heard)[p] != fingerprint) standing_.disagree(peers[p]);
    }
  }

  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override {
    pass(sends, receives, nullptr);
  }

 private:
  std::vector<GlooGroup::Message> messages(std::span<const Wire> wires) const {
    std::vector<GlooGroup::Message> all;
    for (const Wire& wire : wires) {
      if (wire.bytes > 0)
        all.push_back({rank_in(standing_.members(), wire.peer), wire.data, wire.bytes});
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
      standing_.wait("data from Gloo", [&] { return is_ready(passed); });
    } catch (...) {
      // The thread must not outlive the interpreter that the group may call.
      group_->cancel();
      passed.wait_for(std::chrono::seconds(2));
      throw;
    }
    try {
      passed.get();
    } catch (const CommunicationError& error) {
      standing_.blame(error.what());
    }
  }

  Standing& standing_;
  std::shared_ptr<GlooGroup> group_;
};

}  // namespace

std::unique_ptr<HostLink> connect_gloo(Standing& standing,
                                       const std::shared_ptr<FrameworkStore>& store,
                                       std::uint64_t session, std::string& problem) {
  // All have arrived after this, so a connection that takes long is one that cannot be made.
  standing.await_agreement();
  constexpr double kLongestConnection = 30;
  std::future<std::shared_ptr<GlooGroup>> connected = in_background(
      [store, rank = rank_in(standing.members(), standing.self()),
       size = static_cast<int>(standing.members().size()),
       name = fmt::format("gloo.{:x}", Hasher().add(session).add(standing.id()).value()),
       timeout = std::min(standing.monitor().timeout() / 4, kLongestConnection)] {
        return store->connect(name, rank, size, timeout);
      });
  standing.wait(
      "Gloo to connect the ranks", [&] { return is_ready(connected); }, Standing::Needs::kStore);
  try {
    return std::make_unique<GlooLink>(standing, connected.get());
  } catch (const CommunicationError& error) {
    problem = error.what();
    return nullptr;
  }
}

}  // namespace shardmesh
