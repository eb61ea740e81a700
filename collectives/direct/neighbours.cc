#include "shardmesh/collectives/direct/neighbours.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <list>

#include "shardmesh/collectives/direct/in_place.h"
#include "shardmesh/collectives/direct/whereabouts.h"
#include "shardmesh/core/fail.h"

namespace shardmesh::direct {
namespace {

// A segment holds two boards, a page for the rings' states, and the two rings. Of each pair, the
// first is for what goes from the lower process to the higher.
constexpr std::int64_t kBoardsBytes = 2 * sizeof(Board);
constexpr std::int64_t kStatesBytes = 4096;
constexpr std::int64_t kRecordsInRing = 4;

/// Goes with the segment from the higher process of a pair to the lower.
struct Knock {
  std::uint64_t secret;
  std::int64_t process;
};

}  // namespace

std::int64_t largest_record(std::size_t neighbours) {
  constexpr std::size_t kAllRings = std::size_t{16} << 20;
  const auto ring = std::bit_floor(kAllRings / std::max<std::size_t>(neighbours, 4));
  return std::max<std::int64_t>(static_cast<std::int64_t>(ring), 64 << 10) / kRecordsInRing;
}

std::int64_t segment_bytes(std::size_t neighbours) {
  return kBoardsBytes + kStatesBytes + 2 * kRecordsInRing * largest_record(neighbours);
}

Neighbours::Neighbours(std::shared_ptr<Monitor> monitor, const LinkMap& map, const Socket& listener,
                       std::uint64_t secret)
    : monitor_(std::move(monitor)) {
  const Topology& topology = monitor_->topology();
  const std::vector<std::int32_t> wanted = map.neighbours_of(topology.self);
  largest_record_ = largest_record(wanted.size());

  auto lower = wanted.begin();
  Socket outgoing;
  const auto knock = [&] {
    if (lower == wanted.end() || *lower > topology.self) return false;
    Socket::Result result = Socket::Result::kDone;
    if (!outgoing) result = Socket::connect(map.member(*lower).whereabouts.socket, outgoing);
    if (result == Socket::Result::kDone) {
      const Descriptor segment = make_segment(segment_bytes(wanted.size()));
      result = outgoing.send(bytes_of(Knock{secret, topology.self}), segment.get());
      if (result == Socket::Result::kDone) adopt(*lower++, std::move(outgoing), segment, map);
    }
    if (result != Socket::Result::kClosed) return result == Socket::Result::kDone;
    fail<CommunicationError>(
        "initialize: {} is on this host but does not answer, so it has probably ended; if it is "
        "in a sandbox, pass direct=False",
        rank_name(topology, *lower));
  };
  std::list<Socket> incoming;
  const auto answer = [&](Socket& socket) {
    std::string message;
    Descriptor segment;
    const Socket::Result result = socket.receive(message, segment);
    Knock heard{};
    message.copy(reinterpret_cast<char*>(&heard), sizeof(heard));
    const auto process = static_cast<std::int32_t>(heard.process);
    if (segment && heard.secret == secret && process > topology.self && !all_.contains(process) &&
        std::ranges::binary_search(wanted, process)) {
      adopt(process, std::move(socket), segment, map);
    }
    return result != Socket::Result::kLater;
  };
  while (all_.size() < wanted.size()) {
    const auto missing = std::ranges::find_if(wanted, [&](auto p) { return !all_.contains(p); });
    monitor_->wait(rank_name(topology, *missing) + " to share memory", [&] {
      if (Socket socket = listener.accept()) incoming.push_back(std::move(socket));
      const std::size_t before = all_.size();
      incoming.remove_if(answer);
      return knock() || all_.size() > before;
    });
  }
}

void Neighbours::adopt(std::int32_t process, Socket socket, const Descriptor& segment,
                       const LinkMap& map) {
  const std::int32_t self = monitor_->topology().self;
  const int own = self < process ? 0 : 1;
  const std::int64_t capacity = kRecordsInRing * largest_record_;
  Neighbour& n = all_[process];
  n.name = rank_name(monitor_->topology(), process);
  n.awaited = n.name + " on this host";
  n.pid = socket.peer_pid();
  n.rings = map_segment(segment, kBoardsBytes, kStatesBytes + 2 * capacity);
  const auto ring = [&](int way) {
    return Ring(reinterpret_cast<Ring::State*>(n.rings.get()) + way,
                n.rings.get() + kStatesBytes + way * capacity, capacity);
  };
  n.out = ring(own);
  n.in = ring(1 - own);
  n.in.state().reads_in_place = can_read(n.pid, map.member(process).whereabouts.probe);
  if (!map.may_pool(self, process)) return;
  n.socket = std::move(socket);
  const auto board = [&](int way) {
    return std::reinterpret_pointer_cast<Board>(
        map_segment(segment, way * std::int64_t{sizeof(Board)}, sizeof(Board)));
  };
  n.lent = board(own);
  n.borrowed = board(1 - own);
}

std::int64_t Neighbours::push(Neighbour& to, const char* data, std::int64_t bytes) const {
  bytes = std::min(bytes, largest_record_);
  char* record = to.out.reserve(bytes);
  if (record == nullptr) return 0;
  std::memcpy(record, data, bytes);
  to.out.commit();
  return bytes;
}

std::int64_t Neighbours::pull(Neighbour& from, char* data, std::int64_t bytes) const {
  bytes = std::min(bytes, largest_record_);
  const char* record = from.in.peek(bytes);
  if (record == nullptr) return 0;
  std::memcpy(data, record, bytes);
  from.in.consume();
  return bytes;
}

void Neighbours::write(Neighbour& to, const void* data, std::int64_t bytes) {
  for (std::int64_t at = 0, moved = 0; at < bytes; at += moved) {
    monitor_->wait(to.awaited, [&] {
      moved = push(to, static_cast<const char*>(data) + at, bytes - at);
      return moved > 0;
    });
  }
}

void Neighbours::read(Neighbour& from, void* data, std::int64_t bytes) {
  for (std::int64_t at = 0, moved = 0; at < bytes; at += moved) {
    monitor_->wait(from.awaited, [&] {
      moved = pull(from, static_cast<char*>(data) + at, bytes - at);
      return moved > 0;
    });
  }
}

void Neighbours::say_call(Neighbour& to, const Operation& operation) {
  write(to, &operation.fingerprint, sizeof(operation.fingerprint));
}

void Neighbours::expect_call(Neighbour& from, const Operation& operation,
                             const std::function<void()>& meanwhile) {
  std::uint64_t theirs = 0;
  monitor_->wait(from.awaited, [&] {
    if (meanwhile) meanwhile();
    return pull(from, reinterpret_cast<char*>(&theirs), sizeof(theirs)) > 0;
  });
  if (theirs != operation.fingerprint) monitor_->disagree(operation, from.name);
}

void Neighbours::greet(const Operation& operation, std::span<const std::int32_t> peers) {
  for (const std::int32_t peer : peers) say_call(all_.at(peer), operation);
  for (const std::int32_t peer : peers) expect_call(all_.at(peer), operation);
}

void Neighbours::exchange(std::span<const Wire> sends, std::span<const Wire> receives) {
  // By peer, and whether they are sent: the rest of each message.
  std::map<std::pair<std::int32_t, bool>, std::deque<std::span<char>>> lanes;
  for (const bool sent : {true, false}) {
    for (const Wire& wire : sent ? sends : receives) {
      if (wire.bytes == 0) continue;
      lanes[{wire.peer, sent}].emplace_back(static_cast<char*>(wire.data), wire.bytes);
    }
  }
  while (!lanes.empty()) {
    monitor_->wait(all_.at(lanes.begin()->first.first).awaited, [&] {
      bool moved = false;
      for (auto& [lane, messages] : lanes) {
        Neighbour& peer = all_.at(lane.first);
        std::span<char>& rest = messages.front();
        const std::int64_t bytes = lane.second ? push(peer, rest.data(), std::ssize(rest))
                                               : pull(peer, rest.data(), std::ssize(rest));
        rest = rest.subspan(bytes);
        if (rest.empty()) messages.pop_front();
        moved = moved || bytes > 0;
      }
      return moved;
    });
    std::erase_if(lanes, [](const auto& lane) { return lane.second.empty(); });
  }
}

}  // namespace shardmesh::direct
