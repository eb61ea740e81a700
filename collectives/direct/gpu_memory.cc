#include "shardmesh/collectives/direct/gpu_memory.h"

#include <algorithm>
#include <thread>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/direct/board.h"
#include "shardmesh/collectives/direct/locality.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"

namespace shardmesh::direct {
namespace {

constexpr std::chrono::milliseconds kSweepPeriod{50};
constexpr std::chrono::seconds kLongestLeave{5};
/// Communicators use their ids.
constexpr std::uint64_t kPurpose = 0;

}  // namespace

void GpuMemory::leave() {
  if (!sharing_) return;
  leaving_.set_value();
  // Its result has a share in this object.
  std::exchange(keeper_, {}).wait_for(kLongestLeave);
}

GpuSharing& GpuMemory::sharing() {
  if (!sharing_) start();
  return *sharing_;
}

void GpuMemory::start() {
  usual_queue_ = backend(Memory::gpu(gpu_)).queue({});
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

char* GpuMemory::expose(std::shared_ptr<void> host, std::int64_t bytes) {
  std::shared_ptr<char> gpu = sharing().expose(host.get(), bytes);
  return exposures_.emplace_back(Exposure{std::move(host), std::move(gpu)}).gpu.get();
}

std::unique_lock<std::mutex> GpuMemory::enter(Standing& standing,
                                              std::span<const std::int32_t> peers,
                                              const QueuePtr& queue) {
  sharing();
  std::unique_lock lock(mutex_, std::defer_lock);
  standing.wait("its GPU, to let go of a peer's memory", [&] { return lock.try_lock(); });
  ++calls_;
  standing_ = &standing;
  std::vector<std::int32_t> strangers;
  for (const std::int32_t peer : peers) {
    if (!peers_.contains(peer)) strangers.push_back(peer);
  }
  const auto adopt = [&](std::int32_t process, Doorway::Passage passage) {
    const std::shared_ptr<char> both = map_segment(passage.segment, 0, 2 * sizeof(Tally));
    auto* tallies = reinterpret_cast<Tally*>(both.get());
    const int own = standing.self() < process ? 0 : 1;
    peers_.emplace(process, Peer{standing.name(process), std::move(passage.socket), both,
                                 tallies + own, tallies + 1 - own});
  };
  if (!strangers.empty()) {
    doorway_.open({kPurpose, 2 * sizeof(Tally), /*with_socket=*/true}, strangers, standing, adopt);
  }
  // The keeper may never get its turn in a loop of calls.
  if (Clock::now() - swept_at_ > 2 * kSweepPeriod) sweep();
  capturing_ = queue->capturing();
  captured_ = captured_ || capturing_;
  earlier_queue_ = capturing_ ? last_queue_ : std::exchange(last_queue_, queue);
  return lock;
}

std::size_t GpuMemory::slot_for_graph() {
  return 1 + graphs_++ % (std::tuple_size_v<decltype(Board::slots)> - 1);
}

Socket::Result GpuMemory::send_notice(Peer& to, const Notice& notice, int descriptor) {
  const Socket::Result result = to.socket.send(bytes_of(notice), descriptor);
  if (result == Socket::Result::kDone) ++to.to->notices;
  return result;
}

Socket::Result GpuMemory::send_drops(Peer& to) {
  for (; !to.unsent_drops.empty(); to.unsent_drops.pop_front()) {
    if (send_notice(to, to.unsent_drops.front(), -1) == Socket::Result::kLater) {
      return Socket::Result::kLater;
    }
  }
  return Socket::Result::kDone;
}

void GpuMemory::share(std::int32_t launcher, std::span<const ExportPtr> exports) {
  Peer& peer = peers_.at(launcher);
  for (const ExportPtr& shared : exports) {
    if (contains(shared->mapped_by, launcher)) continue;
    const Allocation& allocation = shared->allocation;
    const Descriptor piece(
        allocation.kind == Allocation::Kind::kPiece ? sharing_->export_piece(allocation) : -1);
    const Notice notice{Notice::Kind::kOpen, peer.posts_sent, allocation, shared->handle};
    Socket::Result result = Socket::Result::kLater;
    standing_->wait(peer.name + " on this host", [&] {
      result = send_drops(peer);
      if (result == Socket::Result::kDone) result = send_notice(peer, notice, piece.get());
      if (result == Socket::Result::kDone) shared->mapped_by.push_back(launcher);
      if (result != Socket::Result::kLater) return true;
      if (!earlier_queue_ || earlier_queue_->idle()) peer.to->posts_settled = peer.posts_sent;
      return false;
    });
    if (result == Socket::Result::kClosed) standing_->blame(peer.name + " has hung up");
  }
}

void GpuMemory::tend(std::int32_t awaited) {
  follow_notices(peers_.at(awaited), /*in_call=*/true);
  if (capturing_ || Clock::now() - swept_at_ <= 2 * kSweepPeriod) return;
  sweep();
  for (auto& entry : peers_) {
    Peer& peer = entry.second;
    // This call's kernel, which is yet to be launched, needs the mappings of its post.
    if (peer.served_in == calls_) continue;
    follow_notices(peer, /*in_call=*/false);
    close_if_idle(peer, earlier_queue_);
  }
}

// Any earlier post that has not been served belongs to a communicator that has failed.
void GpuMemory::serve_post(std::int32_t owner, std::uint64_t number) {
  Peer& peer = peers_.at(owner);
  if (number <= peer.posts_served) standing_->disagree(owner);
  peer.posts_served = number - 1;
  follow_notices(peer, /*in_call=*/true);
  peer.posts_served = number;
  peer.served_in = calls_;
  if (peer.unmapped.empty()) return;
  standing_->blame(
      fmt::format("the memory of {} could not be mapped ({}); if that rank is alive, pass "
                  "direct=False to initialize",
                  peer.name, peer.unmapped.begin()->second));
}

void GpuMemory::follow_notices(Peer& owner, bool in_call) {
  for (;; owner.next_notice.reset()) {
    if (!owner.next_notice) {
      // The count spares a call the system call.
      if (in_call && owner.notices_read >= owner.from->notices) break;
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
    if (notice.after_posts > std::max(owner.posts_served, owner.from->posts_settled.load())) break;
    if (notice.kind == Notice::Kind::kDrop) {
      if (owner.unmapped.erase(notice.allocation.id) == 0) owner.imports.drop(notice.allocation);
      continue;
    }
    if (!in_call) break;
    close_dropped(owner);
    try {
      owner.imports.open(*sharing_, notice, owner.next_notice->second);
    } catch (const DeviceError& error) {
      // A post that was called off may have left a notice for memory that has since been freed.
      owner.unmapped[notice.allocation.id] = error.what();
    }
  }
  if (in_call && !capturing_) close_dropped(owner);
  recount(owner);
}

void GpuMemory::recount(Peer& owner) {
  num_mappings_ +=
      std::ssize(owner.imports) - std::exchange(owner.counted, std::ssize(owner.imports));
}

void GpuMemory::close_dropped(Peer& owner) {
  if (!owner.imports.has_dropped()) return;
  standing_->wait("work on its GPU", [&] { return !earlier_queue_ || earlier_queue_->idle(); });
  owner.imports.close_dropped();
}

// Closing waits for the GPU, and holds up the process's launches meanwhile.
void GpuMemory::close_if_idle(Peer& owner, const QueuePtr& last) {
  if (!owner.imports.has_dropped() || (last && !last->idle()) || !usual_queue_->idle()) return;
  owner.imports.close_dropped();
  recount(owner);
}

char* GpuMemory::translate(std::int32_t owner, std::uintptr_t address) {
  Peer& peer = peers_.at(owner);
  if (char* here = peer.imports.translate(address)) return here;
  standing_->blame(fmt::format("the memory of {} is gone", peer.name));
}

void GpuMemory::sweep() {
  exports_->sweep();
  for (auto& entry : peers_) send_drops(entry.second);
  swept_at_ = Clock::now();
}

void GpuMemory::keep() {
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
      Peer& peer = entry.second;
      if (peer.to->posts_settled < peer.posts_sent && idle()) {
        peer.to->posts_settled = peer.posts_sent;
      }
      follow_notices(peer, /*in_call=*/false);
      close_if_idle(peer, last_queue_);
      has_dropped = has_dropped || peer.imports.has_dropped();
    }
  }

  const std::lock_guard lock(mutex_);
  for (auto& entry : peers_) entry.second.socket.hang_up();
  while (!idle()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  for (auto& entry : peers_) entry.second.imports = {};
  // A graph may still be replayed, and must then find its way to the closed gate.
  if (!captured_) exposures_.clear();
  num_mappings_ = 0;
}

}  // namespace shardmesh::direct
