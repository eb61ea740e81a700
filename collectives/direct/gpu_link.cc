#include "shardmesh/collectives/direct/gpu_link.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "shardmesh/collectives/background.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"

namespace shardmesh::direct {
namespace {

using enum FlagOp::Kind;

constexpr std::chrono::milliseconds kSweepPeriod{50};
/// How long a failed owner gives a kernel that is already running on its memory.
constexpr std::chrono::seconds kLongestKernel{1};
constexpr std::chrono::seconds kLongestLeave{5};

static_assert(LinkMap::kLargestCrew <= kMostGateFlags);

}  // namespace

GpuLink::GpuLink(std::shared_ptr<Monitor> monitor, Neighbours& neighbours, int gpu)
    : monitor_(std::move(monitor)), neighbours_(neighbours), gpu_(gpu) {
  for (auto& [process, neighbour] : neighbours.all()) {
    if (!neighbour.socket) continue;
    Peer& peer = peers_[process];
    peer.name = neighbour.name;
    peer.socket = std::move(neighbour.socket);
    peer.lent.host = neighbour.lent;
    peer.borrowed.host = neighbour.borrowed;
  }
}

std::string GpuLink::error() const {
  const auto state = [](const Exposed& board) {
    return board.used ? board.host->broken.load() : 0;
  };
  const auto spoilt = std::ranges::find_if(peers_, [&](const auto& entry) {
    const Peer& peer = entry.second;
    // A signal that is still set is one that a launcher which has left never took.
    const auto untaken = [](const Board::Slot& slot) { return slot.ready.value != 0; };
    return (state(peer.lent) == Board::kSpoilt || state(peer.borrowed) == Board::kSpoilt ||
            (state(peer.lent) == Board::kClosed &&
             std::ranges::any_of(peer.lent.host->slots, untaken))) &&
           monitor_->is_engaged_with({entry.first});
  });
  if (spoilt == peers_.end()) return "";
  for (const auto& [process, peer] : peers_) {
    if (peer.borrowed.host->owner_left && monitor_->is_engaged_with({process})) {
      return fmt::format("{} has left the job, but work on the GPU needs it", peer.name);
    }
  }
  return fmt::format("the GPU's work with {} was called off", spoilt->second.name);
}

void GpuLink::abort() {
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
  for (auto& entry : peers_) {
    Peer& peer = entry.second;
    if (!keeper_.valid()) peer.socket.hang_up();
    if (!captured_ || monitor_->failed()) continue;
    peer.lent.host->owner_left = true;
    for (Board* board : {peer.lent.host.get(), peer.borrowed.host.get()}) {
      std::uint32_t sound = 0;
      board->broken.compare_exchange_strong(sound, Board::kClosed);
    }
    peer.lent.host->release_launcher();
    peer.borrowed.host->release_owner();
  }
  if (!keeper_.valid()) return;
  leaving_.set_value();
  std::exchange(keeper_, {}).wait_for(kLongestLeave);  // Its result has a share in this link.
}

std::unique_lock<std::mutex> GpuLink::enter(const QueuePtr& queue) {
  std::unique_lock lock(mutex_, std::defer_lock);
  monitor_->wait("its GPU, to let go of a peer's memory", [&] { return lock.try_lock(); });
  if (!sharing_) {
    sharing_ = make_gpu_sharing(gpu_);
    exports_.emplace(*sharing_, [this](const Export& gone) {
      for (const std::int32_t launcher : gone.mapped_by) {
        Peer& peer = peers_.at(launcher);
        peer.unsent_drops.push_back({Notice::Kind::kDrop, peer.posts_sent, gone.allocation});
        send_drops(peer);
      }
    });
    keeper_ = in_background([self = shared_from_this()] { self->keep(); });
  }
  // The keeper may never get its turn in a loop of calls.
  if (Clock::now() - swept_at_ > 2 * kSweepPeriod) sweep();
  capturing_ = queue->capturing();
  captured_ = captured_ || capturing_;
  earlier_queue_ = capturing_ ? last_queue_ : std::exchange(last_queue_, queue);
  return lock;
}

template <class Field>
std::uint32_t* GpuLink::on_gpu(Exposed& board, Field& field) {
  if (!board.gpu) {
    board.gpu = sharing_->expose(board.host.get(), sizeof(Board));
    board.used = true;
  }
  const auto offset = reinterpret_cast<char*>(&field) - reinterpret_cast<char*>(board.host.get());
  return reinterpret_cast<std::uint32_t*>(board.gpu.get() + offset);
}

FlagOp GpuLink::flag_op(FlagOp::Kind kind, Exposed& board, Board::Flag& flag, std::uint32_t value) {
  return {kind, on_gpu(board, flag), value};
}

std::size_t GpuLink::slot_for_graph() {
  return 1 + graphs_++ % (std::tuple_size_v<decltype(Board::slots)> - 1);
}

Socket::Result GpuLink::send_notice(Peer& to, const Notice& notice, int descriptor) {
  const Socket::Result result = to.socket.send(bytes_of(notice), descriptor);
  if (result == Socket::Result::kDone) ++to.lent.host->notices;
  return result;
}

Socket::Result GpuLink::send_drops(Peer& to) {
  for (; !to.unsent_drops.empty(); to.unsent_drops.pop_front()) {
    if (send_notice(to, to.unsent_drops.front(), -1) == Socket::Result::kLater) {
      return Socket::Result::kLater;
    }
  }
  return Socket::Result::kDone;
}

void GpuLink::share(std::int32_t launcher, std::span<const ExportPtr> exports) {
  Peer& peer = peers_.at(launcher);
  for (const ExportPtr& shared : exports) {
    if (contains(shared->mapped_by, launcher)) continue;
    const Allocation& allocation = shared->allocation;
    const Descriptor piece(
        allocation.kind == Allocation::Kind::kPiece ? sharing_->export_piece(allocation) : -1);
    const Notice notice{Notice::Kind::kOpen, peer.posts_sent, allocation, shared->handle};
    Socket::Result result = Socket::Result::kLater;
    monitor_->wait(neighbours_[launcher].awaited, [&] {
      result = send_drops(peer);
      if (result == Socket::Result::kDone) result = send_notice(peer, notice, piece.get());
      return result != Socket::Result::kLater;
    });
    if (result == Socket::Result::kClosed) monitor_->blame(peer.name + " has hung up");
    shared->mapped_by.push_back(launcher);
  }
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

void GpuLink::post(Seat launcher, const Operation& operation, const Words& words) {
  Neighbour& to = neighbours_[launcher.process];
  neighbours_.say_call(to, operation);
  neighbours_.write(to, &launcher.slot, sizeof(launcher.slot));
  send(launcher.process, words);
  ++peers_.at(launcher.process).posts_sent;
}

GpuLink::Seat GpuLink::await_post(std::int32_t owner, const Operation& operation, Words& words) {
  Peer& peer = peers_.at(owner);
  Neighbour& from = neighbours_[owner];
  neighbours_.expect_call(from, operation, [&] { follow_notices(peer, /*in_call=*/true); });
  Seat seat{owner, 0};
  neighbours_.read(from, &seat.slot, sizeof(seat.slot));
  receive(owner, words);
  follow_notices(peer, /*in_call=*/true);
  ++peer.posts_served;
  return seat;
}

void GpuLink::follow_notices(Peer& owner, bool in_call) {
  const auto before = static_cast<std::int64_t>(owner.imports.size());
  for (;; owner.next_notice.reset()) {
    if (!owner.next_notice) {
      // The count spares a call the system call.
      if (in_call && owner.notices_read >= owner.borrowed.host->notices) break;
      std::string message;
      Descriptor descriptor;
      const Socket::Result result = owner.socket.receive(message, descriptor);
      if (result == Socket::Result::kClosed) owner.imports.drop_all();
      if (result != Socket::Result::kDone) break;
      ++owner.notices_read;
      owner.next_notice.emplace(Notice{}, std::move(descriptor));
      message.copy(reinterpret_cast<char*>(&owner.next_notice->first), sizeof(Notice));
    }
    const Notice& notice = owner.next_notice->first;
    if (notice.after_posts > owner.posts_served) break;
    if (notice.kind == Notice::Kind::kDrop) {
      owner.imports.drop(notice.allocation);
      continue;
    }
    if (!in_call) break;
    close_dropped(owner);
    try {
      owner.imports.open(*sharing_, notice, owner.next_notice->second);
    } catch (const DeviceError& error) {
      monitor_->blame(
          fmt::format("the memory of {} could not be mapped ({}); if that rank is "
                      "alive, pass direct=False to initialize",
                      owner.name, error.what()));
    }
  }
  num_mappings_ += static_cast<std::int64_t>(owner.imports.size()) - before;
  if (in_call && !capturing_) close_dropped(owner);
}

void GpuLink::close_dropped(Peer& owner) {
  if (!owner.imports.has_dropped()) return;
  monitor_->wait("work on its GPU", [&] { return !earlier_queue_ || earlier_queue_->idle(); });
  owner.imports.close_dropped();
}

char* GpuLink::translate(std::int32_t owner, std::uintptr_t address) {
  Peer& peer = peers_.at(owner);
  char* here = peer.imports.translate(address);
  if (here == nullptr) monitor_->blame(fmt::format("the memory of {} is gone", peer.name));
  return here;
}

void GpuLink::queue_as_owner(Seat launcher, bool signal, bool wait, const QueuePtr& queue) {
  Exposed& board = peers_.at(launcher.process).lent;
  Board::Slot& slot = board.host->slots.at(launcher.slot);
  const std::array ops = {flag_op(kWrite, board, slot.ready, 1),
                          flag_op(kAwait, board, slot.done, Board::kFinished),
                          flag_op(kWrite, board, slot.done, 0)};
  sharing_->queue_flags({ops.begin() + (signal ? 0 : 1), wait ? ops.end() : ops.begin() + 1},
                        queue);
}

void GpuLink::queue_window(Seat launcher, const QueuePtr& queue) {
  Exposed& board = peers_.at(launcher.process).lent;
  Board::Slot& slot = board.host->slots.at(launcher.slot);
  const std::array ops = {flag_op(kWrite, board, slot.window_ready, 1),
                          flag_op(kAwait, board, slot.window_done, 1),
                          flag_op(kWrite, board, slot.window_done, 0)};
  sharing_->queue_flags(ops, queue);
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
  sharing_->queue_flags(waits, queue);
  sharing_->gate(flags, queue);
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
  if (!ops.empty()) sharing_->queue_flags(ops, queue);
  std::vector<GateFlags> flags;
  for (const Seat& owner : owners) {
    Exposed& board = peers_.at(owner.process).borrowed;
    flags.push_back({on_gpu(board, board.host->broken), nullptr, nullptr});
  }
  sharing_->gate(flags, queue);
}

void GpuLink::queue_closing(std::span<const Seat> owners, bool windows, const QueuePtr& queue) {
  std::vector<FlagOp> ops;
  for (const Seat& owner : owners) {
    Exposed& board = peers_.at(owner.process).borrowed;
    Board::Slot& slot = board.host->slots.at(owner.slot);
    ops.push_back(windows ? flag_op(kWrite, board, slot.window_done, 1)
                          : flag_op(kWrite, board, slot.done, Board::kFinished));
  }
  if (!ops.empty()) sharing_->queue_flags(ops, queue);
}

void GpuLink::sweep() {
  exports_->sweep();
  for (auto& entry : peers_) send_drops(entry.second);
  swept_at_ = Clock::now();
}

void GpuLink::keep() {
  const QueuePtr usual = backend(Memory::gpu(gpu_)).queue({});
  const auto idle = [&] { return !last_queue_ || last_queue_->idle(); };
  const std::future<void> leaving = leaving_.get_future();
  bool has_dropped = false;
  while (leaving.wait_for(has_dropped ? kSweepPeriod / 25 : kSweepPeriod) !=
         std::future_status::ready) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) continue;
    if (Clock::now() - swept_at_ > kSweepPeriod / 2) sweep();
    has_dropped = false;
    for (auto& entry : peers_) {
      Imports& imports = entry.second.imports;
      follow_notices(entry.second, /*in_call=*/false);
      // Closing waits for the GPU, and holds up the process's launches meanwhile.
      if (imports.has_dropped() && idle() && usual->idle()) imports.close_dropped();
      has_dropped = has_dropped || imports.has_dropped();
    }
  }

  const std::lock_guard lock(mutex_);
  for (auto& entry : peers_) entry.second.socket.hang_up();
  while (!idle()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  for (auto& entry : peers_) {
    entry.second.imports = {};
    // A graph may still be replayed, and must then find its way to the closed gate.
    if (!captured_) entry.second.lent.gpu = entry.second.borrowed.gpu = nullptr;
  }
  num_mappings_ = 0;
}

}  // namespace shardmesh::direct
