#include "shardmesh/collectives/store/store_link.h"

#include <algorithm>
#include <deque>
#include <map>

#include "shardmesh/core/fail.h"

namespace shardmesh {
namespace {

/// PyTorch's TCP store takes values of at most 8 MiB.
constexpr std::int64_t kChunkBytes = std::int64_t{4} << 20;

/// Each pair of processes has one chunk in the store at a time in each direction. The receiver
/// erases it, which tells the sender to go on.
class StoreLink final : public HostLink {
 public:
  StoreLink(std::shared_ptr<Monitor> monitor, std::shared_ptr<Store> store, std::uint64_t session)
      : monitor_(std::move(monitor)), store_(std::move(store)), session_(session) {}

  void greet(const Operation& /*operation*/, std::span<const std::int32_t> /*peers*/) override {
    monitor_->await_agreement();
  }

  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override {
    std::map<std::int32_t, Lane> out = cut_up(sends);
    std::map<std::int32_t, Lane> in = cut_up(receives);
    // Each chunk has the whole timeout.
    while (!out.empty() || !in.empty()) {
      monitor_->wait("data through the store", [&] {
        bool moved = false;
        for (auto& lane : out) moved |= push(lane.first, lane.second);
        for (auto& lane : in) moved |= pull(lane.first, lane.second);
        return moved;
      });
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
    return fmt::format("data.{:x}.{}.{}.{}", session_, from, to, passed_[{from, to}]);
  }

  bool push(std::int32_t peer, Lane& lane) {
    const std::int32_t self = monitor_->topology().self;
    if (!lane.posted) {
      const std::span<char> chunk = lane.chunks.front();
      store_->set(key(self, peer), std::string(chunk.begin(), chunk.end()));
      lane.posted = true;
      return true;
    }
    if (store_->contains(key(self, peer))) return false;
    ++passed_[{self, peer}];
    lane.chunks.pop_front();
    lane.posted = false;
    return true;
  }

  bool pull(std::int32_t peer, Lane& lane) {
    const std::int32_t self = monitor_->topology().self;
    const std::optional<std::string> value = store_->get(key(peer, self));
    if (!value) return false;
    if (value->size() != lane.chunks.front().size()) {
      fail<CommunicationError>("the store holds {} bytes from {} in place of {}", value->size(),
                               rank_name(monitor_->topology(), peer), lane.chunks.front().size());
    }
    std::copy(value->begin(), value->end(), lane.chunks.front().begin());
    store_->erase(key(peer, self));
    ++passed_[{peer, self}];
    lane.chunks.pop_front();
    return true;
  }

  std::shared_ptr<Monitor> monitor_;
  std::shared_ptr<Store> store_;
  std::uint64_t session_;
  std::map<std::pair<std::int32_t, std::int32_t>, std::uint64_t> passed_;
};

}  // namespace

std::unique_ptr<HostLink> make_store_link(std::shared_ptr<Monitor> monitor,
                                          std::shared_ptr<Store> store, std::uint64_t session) {
  return std::make_unique<StoreLink>(std::move(monitor), std::move(store), session);
}

}  // namespace shardmesh
