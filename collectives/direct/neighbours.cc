#include "shardmesh/collectives/direct/neighbours.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <set>

#include "shardmesh/collectives/direct/locality.h"

namespace shardmesh::direct {
namespace {

// A segment holds two boards, a page for the rings' states, and the two rings. Of each pair, the
// first is for what goes from the lower process to the higher.
constexpr std::int64_t kBoardsBytes = 2 * sizeof(Board);
constexpr std::int64_t kStatesBytes = 4096;
constexpr std::int64_t kRecordsInRing = 4;

}  // namespace

std::int64_t largest_record(std::size_t neighbours) {
  constexpr std::size_t kAllRings = std::size_t{16} << 20;
  const auto ring = std::bit_floor(kAllRings / std::max<std::size_t>(neighbours, 4));
  return std::max<std::int64_t>(static_cast<std::int64_t>(ring), 64 << 10) / kRecordsInRing;
}

std::int64_t segment_bytes(std::size_t neighbours) {
  return kBoardsBytes + kStatesBytes + 2 * kRecordsInRing * largest_record(neighbours);
}

void Neighbours::open(std::span<const std::int32_t> peers) {
  if (all_.size() == count_) return;
  std::set<std::int32_t> missing(peers.begin(), peers.end());
  std::erase_if(missing, [&](std::int32_t peer) { return all_.contains(peer); });
  doorway_.open(
      {standing_.id(), segment_bytes(count_)}, std::vector(missing.begin(), missing.end()),
      standing_,
      [&](std::int32_t peer, const Doorway::Passage& passage) { adopt(peer, passage.segment); });
}

void Neighbours::shrink() {
  for (auto& entry : all_) {
    const Ring& ring = entry.second.out;
    if (ring.drained()) madvise(ring.data(), ring.capacity(), MADV_REMOVE);
  }
}

void Neighbours::adopt(std::int32_t process, const Descriptor& segment) {
  const std::int32_t self = standing_.self();
  const int own = self < process ? 0 : 1;
  const std::int64_t capacity = kRecordsInRing * largest_record_;
  Neighbour& n = all_[process];
  n.process = process;
  n.name = standing_.name(process);
  n.awaited = n.name + " on this host";
  n.pid = doorway_.pid(process);
  n.rings = map_segment(segment, kBoardsBytes, kStatesBytes + 2 * capacity);
  const auto ring = [&](int way) {
    return Ring(reinterpret_cast<Ring::State*>(n.rings.get()) + way,
                n.rings.get() + kStatesBytes + way * capacity, capacity);
  };
  n.out = ring(own);
  n.in = ring(1 - own);
  n.in.state().reads_in_place = doorway_.reads_in_place(process);
  if (!doorway_.map().may_pool(self, process)) return;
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
    standing_.wait(to.awaited, [&] {
      moved = push(to, static_cast<const char*>(data) + at, bytes - at);
      return moved > 0;
    });
  }
}

void Neighbours::read(Neighbour& from, void* data, std::int64_t bytes) {
  for (std::int64_t at = 0, moved = 0; at < bytes; at += moved) {
    standing_.wait(from.awaited, [&] {
      moved = pull(from, static_cast<char*>(data) + at, bytes - at);
      return moved > 0;
    });
  }
}

void Neighbours::say_call(Neighbour& to, std::uint64_t fingerprint) {
  write(to, &fingerprint, sizeof(fingerprint));
}

void Neighbours::expect_call(Neighbour& from, std::uint64_t fingerprint,
                             const std::function<void()>& meanwhile) {
  std::uint64_t theirs = 0;
  doorway_.wait_for(from.process, standing_, [&] {
    if (meanwhile) meanwhile();
    return pull(from, reinterpret_cast<char*>(&theirs), sizeof(theirs)) > 0;
  });
  if (theirs != fingerprint) standing_.disagree(from.process);
}

void Neighbours::greet(std::uint64_t fingerprint, std::span<const std::int32_t> peers) {
  open(peers);
  for (const std::int32_t peer : peers) say_call(all_.at(peer), fingerprint);
  for (const std::int32_t peer : peers) expect_call(all_.at(peer), fingerprint);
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
  std::vector<std::int32_t> peers;
  for (const auto& lane : lanes) peers.push_back(lane.first.first);
  open(peers);
  while (!lanes.empty()) {
    standing_.wait(all_.at(lanes.begin()->first.first).awaited, [&] {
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
