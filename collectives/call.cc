// Communicator::Call, apart from its letters.

#include <algorithm>
#include <random>
#include <thread>

#include "shardmesh/collectives/communicator.h"
#include "shardmesh/collectives/gloo/gloo_link.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {

Communicator::Call::Call(const Turn& turn, Uses uses, GpuWork gpu_work)
    : communicator_(turn.communicator()),
      links_(communicator_.links_),
      uses_(uses),
      gpu_work_(std::move(gpu_work)),
      is_captured_(gpu_work_.queue && gpu_work_.queue->capturing()),
      gpu_turn_(links_.gpu_turn_, std::defer_lock) {
  Standing& standing = communicator_.standing_;
  const Operation& operation = *turn.operation();
  standing.check();
  if (uses.gpus && !standing.channel().empty()) {
    if (is_captured_) {
      fail("{}: a graph's replays cannot be ordered among channels; capture it outside any channel",
           operation.description);
    }
    if (uses.nccl && !links_.monitor().watched()) {
      fail<Unavailable>(
          "{}: a job with no store has one NCCL communicator, which channels cannot share; start "
          "it with torchrun, mpirun or a directory",
          operation.description);
    }
    uses_.near = uses_.far = true;
  }
  greets_all_ = std::ranges::all_of(communicator_.peers_, [&](const auto& entry) {
    return entry.first == LinkKind::kSharedMemory ? uses_.near : uses_.far;
  });
  // A graph replays with no call at all, so its capture is not logged.
  fingerprint_ =
      is_captured_ ? operation.fingerprint : standing.log_call(turn.operation(), greets_all_);
}

void Communicator::Call::begin() {
  Standing& standing = communicator_.standing_;
  Monitor& monitor = links_.monitor();
  greet();
  if (uses_.gpus && !standing.channel().empty()) {
    agree_on_gpu_turn();
  } else if (gpu_work_.queue) {
    links_.gpu_turn_.check_not_held();
    standing.wait("another thread's call on its GPU", [&] { return gpu_turn_.try_lock(); });
  }
  if (!gpu_work_.queue) return;
  if (is_captured_) return monitor.capture_call(standing, gpu_work_.writes);
  ticket_ = monitor.queue_call(standing, gpu_work_.writes);
  monitor.check_results();  // Or this call might pass bad ones on.
}

void Communicator::Call::end() {
  if (ticket_) links_.queue_receipt(*ticket_, gpu_work_.queue);
  communicator_.check();
}

void Communicator::Call::call_off() {
  if (!gpu_turn_) return;
  communicator_.gpu_link_
      ->abort();  // Or earlier calls would hand the crew what NCCL leaves behind.
  if (links_.nccl_) links_.nccl_->settle(communicator_.standing_);
}

void Communicator::Call::greet() {
  if (uses_.near && num_neighbours() > 0) links_.note_use_of_rings(communicator_);
  for (const auto& [kind, peers] : communicator_.peers_) {
    if (!(kind == LinkKind::kSharedMemory ? uses_.near : uses_.far)) continue;
    if (kind == LinkKind::kGloo && !communicator_.gloo_was_tried_) connect_gloo();
    communicator_.host_link(host_link(peers[0]))->greet(fingerprint_, peers);
  }
  if (greets_all_ && !is_captured_) communicator_.standing_.confirm();
}

void Communicator::Call::connect_gloo() {
  std::string problem;
  std::unique_ptr<HostLink> link = shardmesh::connect_gloo(
      communicator_.standing_, links_.framework_store_, links_.session_, problem);
  problem = consult(communicator_.members(), problem, [](const std::vector<std::string>& problems) {
    return *std::ranges::max_element(problems);
  });
  communicator_.gloo_was_tried_ = true;
  if (problem.empty()) {
    communicator_.gloo_ = std::move(link);
  } else {
    const std::lock_guard lock(links_.mutex_);
    links_.gloo_problem_ = problem;
  }
}

// Work that waits for a peer holds up what is queued after it, often on other streams too. So if
// two GPUs got two channels' work in different orders, both would stop. A call in a named channel
// is therefore queued only when every member has the GPU's turn, and no earlier work is unfinished.
//
// A member with unfinished work keeps the turn, so that it gets no further ahead. One with none
// lets its other threads go on, since the first may be waiting for their calls.
void Communicator::Call::agree_on_gpu_turn() {
  using std::chrono::microseconds;
  links_.gpu_turn_.check_not_held();
  std::minstd_rand random(std::random_device{}());
  Stopwatch stopwatch;
  for (microseconds patience(200);; patience = std::min(2 * patience, microseconds(20'000))) {
    bool ready = !gpu_work_.queue;
    wait_until([&, until = Clock::now() + patience] {
      ready = ready || ((gpu_turn_ || gpu_turn_.try_lock()) && links_.monitor().gpu_is_idle());
      return ready || Clock::now() > until;
    });
    const auto all = [](const std::vector<std::string>& votes) { return std::ranges::min(votes); };
    if (consult(communicator_.members(), ready ? "1" : "0", all) == "1") return;
    if (!ready && stopwatch.read() > links_.monitor().timeout()) {
      fail<Timeout>("it waited {:g} s for other channels' work on its GPU",
                    links_.monitor().timeout());
    }
    if (!ready) continue;
    if (gpu_turn_) gpu_turn_.unlock();
    // At random, or two channels might each hold one member's turn for ever.
    std::this_thread::sleep_for(microseconds(random() % patience.count()));
  }
}

LinkKind Communicator::Call::host_link(std::int32_t peer) const {
  const LinkKind kind = links_.map().host_link(links_.self(), peer);
  return kind == LinkKind::kGloo && !communicator_.gloo_ ? LinkKind::kStore : kind;
}

// All processes take the links in one order, and each link's part is complete in itself.
void Communicator::Call::exchange(std::span<const Wire> sends, std::span<const Wire> receives) {
  std::map<LinkKind, std::pair<std::vector<Wire>, std::vector<Wire>>> by_link;
  for (const Wire& wire : sends) by_link[host_link(wire.peer)].first.push_back(wire);
  for (const Wire& wire : receives) by_link[host_link(wire.peer)].second.push_back(wire);
  for (const auto& [kind, wires] : by_link) {
    communicator_.host_link(kind)->exchange(wires.first, wires.second);
  }
}

nccl::JobLink& Communicator::Call::open_nccl(const std::vector<std::int32_t>& group) {
  nccl::JobLink& link = links_.nccl();
  link.begin(communicator_.standing_, group, gpu_work_.queue,
             [&](const std::string& message, const Answer& answer) {
               await_agreement();  // The host links may not have been greeted.
               return consult(group, message, answer);
             });
  return link;
}

}  // namespace shardmesh
