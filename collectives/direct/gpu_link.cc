#include "shardmesh/collectives/direct/gpu_link.h"

#include <algorithm>
#include <array>
#include <thread>

#include "shardmesh/collectives/background.h"
#include "shardmesh/core/fail.h"

namespace shardmesh::direct {
namespace {

using enum FlagOp::Kind;

/// How long a failed owner gives a kernel that is already running on its memory.
constexpr std::chrono::seconds kLongestKernel{1};

struct Heading {
  std::size_t slot;
  std::uint64_t number;
};

static_assert(LinkMap::kLargestCrew <= kMostGateFlags);

}  // namespace

std::string GpuLink::error() const {
  const std::lock_guard lock(mutex_);
  const auto state = [](const Exposed& board) {
    return board.gpu != nullptr ? board.host->broken.load() : 0;
  };
  const auto spoilt = std::ranges::find_if(peers_, [&](const auto& entry) {
    const Peer& peer = entry.second;
    // A signal that is still set is one that a launcher which has left never took.
    const auto untaken = [](const Board::Slot& slot) { return slot.ready.value != 0; };
    return state(peer.lent) == Board::kSpoilt || state(peer.borrowed) == Board::kSpoilt ||
           (state(peer.lent) == Board::kClosed &&
            std::ranges::any_of(peer.lent.host->slots, untaken));
  });
  if (spoilt == peers_.end()) return "";
  for (const auto& [process, peer] : peers_) {
    if (peer.borrowed.host->owner_left) {
      return fmt::format("{} has left the job, but work on the GPU needs it", peer.name);
    }
  }
  return fmt::format("the GPU's work with {} was called off", spoilt->second.name);
}

void GpuLink::abort() {
  const std::lock_guard lock(mutex_);
  if (peers_.empty()) return;
  std::vector<std::shared_ptr<Board>> lent;
  for (auto& entry : peers_) {
    Peer& peer = entry.second;
    peer.lent.host->broken = peer.borrowed.host->broken = Board::kSpoilt;
    peer.borrowed.host->release_launcher();
    lent.push_back(peer.lent.host);
  }
  // Once its stream goes on, this process may reuse the memory, so a kernel that passed the gate
  // before `broken` was set must end first.
  in_background([lent] {
    const auto deadline = Clock::now() + kLongestKernel;
    const auto running = [](const Board::Slot& slot) { return slot.done.value == Board::kStarted; };
    for (const auto& board : lent) {
      while (std::ranges::any_of(board->slots, running) && Clock::now() < deadline) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      board->release_owner();
    }
  });
}

void GpuLink::leave() {
  const std::lock_guard lock(mutex_);
  if (!captured_ || neighbours_.standing().failed()) return;
  for (auto& entry : peers_) {
    Peer& peer = entry.second;
    peer.lent.host->owner_left = true;
    for (Board* board : {peer.lent.host.get(), peer.borrowed.host.get()}) {
      std::uint32_t sound = 0;
      board->broken.compare_exchange_strong(sound, Board::kClosed);
    }
    peer.lent.host->release_launcher();
    peer.borrowed.host->release_owner();
  }
}

std::unique_lock<std::mutex> GpuLink::enter(std::span<const std::int32_t> peers,
                                            const QueuePtr& queue) {
  neighbours_.open(peers);
  for (const std::int32_t process : peers) {
    if (peers_.contains(process)) continue;
    const std::lock_guard lock(mutex_);
    Peer& peer = peers_[process];
    peer.name = neighbours_[process].name;
    peer.lent.host = neighbours_[process].lent;
    peer.borrowed.host = neighbours_[process].borrowed;
  }
  // It checks the standing, so any later abort covers these boards.
  std::unique_lock entered = memory_.enter(neighbours_.standing(), peers, queue);
  if (guard_ == nullptr) guard_ = memory_.sharing().new_guard();
  captured_ = captured_ || queue->capturing();
  return entered;
}

template <class Field>
std::uint32_t* GpuLink::on_gpu(Exposed& board, Field& field) {
  if (board.gpu == nullptr) board.gpu = memory_.expose(board.host, sizeof(Board));
  const auto offset = reinterpret_cast<char*>(&field) - reinterpret_cast<char*>(board.host.get());
  return reinterpret_cast<std::uint32_t*>(board.gpu + offset);
}

FlagOp GpuLink::flag_op(FlagOp::Kind kind, Exposed& board, Board::Flag& flag, std::uint32_t value) {
  return {kind, on_gpu(board, flag), value};
}

void GpuLink::send(std::int32_t peer, const Words& words) {
  const std::size_t size = words.size();
  neighbours_.write(neighbours_[peer], &size, sizeof(size));
  neighbours_.write(neighbours_[peer], words.data(), std::ssize(std::as_bytes(std::span(words))));
}

void GpuLink::receive(std::int32_t peer, Words& words) {
  std::size_t size = 0;
  neighbours_.read(neighbours_[peer], &size, sizeof(size));
  words.resize(size);
  neighbours_.read(neighbours_[peer], words.data(), std::ssize(std::as_bytes(std::span(words))));
}

void GpuLink::post(Seat launcher, std::uint64_t fingerprint, const Words& words) {
  Neighbour& to = neighbours_[launcher.process];
  const Heading heading{launcher.slot, memory_.number_post(launcher.process)};
  neighbours_.say_call(to, fingerprint);
  neighbours_.write(to, &heading, sizeof(heading));
  send(launcher.process, words);
}

GpuLink::Seat GpuLink::await_post(std::int32_t owner, std::uint64_t fingerprint, Words& words) {
  Neighbour& from = neighbours_[owner];
  neighbours_.expect_call(from, fingerprint, [&] { memory_.tend(owner); });
  Heading heading{};
  neighbours_.read(from, &heading, sizeof(heading));
  receive(owner, words);
  memory_.serve_post(owner, heading.number);
  return {owner, heading.slot};
}

void GpuLink::queue_as_owner(Seat launcher, bool signal, bool wait, const QueuePtr& queue) {
  Exposed& board = peers_.at(launcher.process).lent;
  Board::Slot& slot = board.host->slots.at(launcher.slot);
  const std::array ops = {flag_op(kWrite, board, slot.ready, 1),
                          flag_op(kAwait, board, slot.done, Board::kFinished),
                          flag_op(kWrite, board, slot.done, 0)};
  memory_.sharing().queue_flags(
      {ops.begin() + (signal ? 0 : 1), wait ? ops.end() : ops.begin() + 1}, queue);
}

void GpuLink::queue_window(Seat launcher, const QueuePtr& queue) {
  Exposed& board = peers_.at(launcher.process).lent;
  Board::Slot& slot = board.host->slots.at(launcher.slot);
  const std::array ops = {flag_op(kWrite, board, slot.window_ready, 1),
                          flag_op(kAwait, board, slot.window_done, 1),
                          flag_op(kWrite, board, slot.window_done, 0)};
  memory_.sharing().queue_flags(ops, queue);
}

// Each write from a stream takes microseconds, so the gate clears the flags, all at once.
void GpuLink::queue_opening(std::span<const Seat> owners, const QueuePtr& queue) {
  std::vector<FlagOp> waits;
  std::vector<GateFlags> flags;
  for (const Seat& owner : owners) {
    Exposed& board = peers_.at(owner.process).borrowed;
    Board::Slot& slot = board.host->slots.at(owner.slot);
    waits.push_back(flag_op(kAwait, board, slot.ready, 1));
    flags.push_back(
        {on_gpu(board, board.host->broken), on_gpu(board, slot.ready), on_gpu(board, slot.done)});
  }
  memory_.sharing().queue_flags(waits, queue);
  memory_.sharing().gate(flags, guard_, queue);
}

void GpuLink::queue_gate(std::span<const Seat> owners, std::span<const Seat> filling,
                         const QueuePtr& queue) {
  std::vector<FlagOp> ops;
  for (const Seat& owner : filling) {
    Exposed& board = peers_.at(owner.process).borrowed;
    Board::Flag& ready = board.host->slots.at(owner.slot).window_ready;
    ops.push_back(flag_op(kAwait, board, ready, 1));
    ops.push_back(flag_op(kWrite, board, ready, 0));
  }
  if (!ops.empty()) memory_.sharing().queue_flags(ops, queue);
  std::vector<GateFlags> flags;
  for (const Seat& owner : owners) {
    Exposed& board = peers_.at(owner.process).borrowed;
    flags.push_back({on_gpu(board, board.host->broken), nullptr, nullptr});
  }
  memory_.sharing().gate(flags, guard_, queue);
}

void GpuLink::queue_closing(std::span<const Seat> owners, bool windows, const QueuePtr& queue) {
  std::vector<FlagOp> ops;
  for (const Seat& owner : owners) {
    Exposed& board = peers_.at(owner.process).borrowed;
    Board::Slot& slot = board.host->slots.at(owner.slot);
    ops.push_back(windows ? flag_op(kWrite, board, slot.window_done, 1)
                          : flag_op(kWrite, board, slot.done, Board::kFinished));
  }
  if (!ops.empty()) memory_.sharing().queue_flags(ops, queue);
}

}  // namespace shardmesh::direct
