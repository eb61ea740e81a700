#include "shardmesh/collectives/store/store_link.h"

#include <algorithm>
#include <deque>
#include <map>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"

namespace shardmesh {
namespace {

/// PyTorch's TCP store takes values of at most 8 MiB.
constexpr std::int64_t kChunkBytes = std::int64_t{4} << 20;
constexpr std::string_view kAwaited = "data through the store";

/// Each pair of processes has one chunk in the store at a time in each direction. The receiver
/// erases it, which tells the sender to go on.
class StoreLink final : public HostLink {
 public:
  StoreLink(Standing& standing, Courier& courier, std::uint64_t session)
      : standing_(standing),
        courier_(courier),
        name_(Hasher().add(session).add(standing.id()).value()) {}

  void greet(std::uint64_t /*fingerprint*/, std::span<const std::int32_t> /*peers*/) override {
    standing_.await_agreement();
  }

  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override {
    std::map<std::int32_t, Lane> out = cut_up(sends);
    std::map<std::int32_t, Lane> in = cut_up(receives);
    // Each chunk has the whole timeout.
    while (!out.empty() || !in.empty()) {
      const auto step = [&] {
        bool moved = false;
        for (auto& lane : out) moved |= push(lane.first, lane.second);
        for (auto& lane : in) moved |= pull(lane.first, lane.second);
        return moved;
      };
      standing_.wait(kAwaited, step, Standing::Needs::kStore);
      for (auto* lanes : {&out, &in}) {
        std::erase_if(*lanes, [](const auto& lane) { return lane.second.chunks.empty(); });
      }
    }
  }

 private:
  struct Lane {
    std::deque<std::span<char>> chunks;
    bool posted = false;
  };

  template <class Errand>
  auto ask(Errand errand) {
    auto answer = courier_.send(std::move(errand));
    const auto ready = [&] {
      return answer.wait_for(std::chrono::milliseconds(10)) == std::future_status::ready;
    };
    standing_.wait(kAwaited, ready, Standing::Needs::kStore);
    try {
      return answer.get();
    } catch (const CommunicationError& error) {
      standing_.blame(fmt::format("the store failed: {}", error.what()));
    }
  }

  static std::map<std::int32_t, Lane> cut_up(std::span<const Wire> wires) {
    std::map<std::int32_t, Lane> lanes;
    for (const Wire& wire : wires) {
      for (std::int64_t at = 0; at < wire.bytes; at += kChunkBytes) {
        lanes[wire.peer].chunks.emplace_back(static_cast<char*>(wire.data) + at,
                                             std::min(kChunkBytes, wire.bytes - at));
      }
    }
    return lanes;
  }

  /// Numbered, so that a file system's cache can never serve an earlier chunk in its place.
  std::string key(std::int32_t from, std::int32_t to) {
    return fmt::format("data.{:x}.{}.{}.{}", name_, from, to, passed_[{from, to}]);
  }

  bool push(std::int32_t peer, Lane& lane) {
    const std::int32_t self = standing_.self();
    if (!lane.posted) {
      const std::span<char> chunk = lane.chunks.front();
      ask([name = key(self, peer), value = std::string(chunk.begin(), chunk.end())](Store& store) {
        store.set(name, value);
      });
      lane.posted = true;
      return true;
    }
    if (ask([name = key(self, peer)](Store& store) { return store.contains(name); })) return false;
    ++passed_[{self, peer}];
    lane.chunks.pop_front();
    lane.posted = false;
    return true;
  }

  bool pull(std::int32_t peer, Lane& lane) {
    const std::int32_t self = standing_.self();
    const std::optional<std::string> value = ask([name = key(peer, self)](Store& store) {
      std::optional<std::string> taken = store.get(name);
      if (taken) store.erase(name);
      return taken;
    });
    if (!value) return false;
    if (value->size() != lane.chunks.front().size()) {
      fail<CommunicationError>("the store holds {} bytes from {} in place of {}", value->size(),
                               standing_.name(peer), lane.chunks.front().size());
    }
    std::copy(value->begin(), value->end(), lane.chunks.front().begin());
    ++passed_[{peer, self}];
    lane.chunks.pop_front();
    return true;
  }

  Standing& standing_;
  Courier& courier_;
  std::uint64_t name_;
  std::map<std::pair<std::int32_t, std::int32_t>, std::uint64_t> passed_;
};

}  // namespace

std::unique_ptr<HostLink> make_store_link(Standing& standing, Courier& courier,
                                          std::uint64_t session) {
  return std::make_unique<StoreLink>(standing, courier, session);
}

}  // namespace shardmesh
