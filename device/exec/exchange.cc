#include "shardmesh/device/exec/exchange.h"

#include <algorithm>
#include <utility>

#include "shardmesh/device/exec/ferry.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {

void Exchange::add(const Session& session, const Arrangement& arrangement, std::size_t index,
                   const Rank& rank, Stage& stage) {
  const auto group_of = [&](const Rank& peer) -> Ends& {
    if (peer.process == rank.process) return peer.kind == rank.kind ? between_gpus_ : across_bus_;
    return arrangement.goes_by_nccl(rank, peer) ? by_nccl_ : by_host_;
  };
  const Memory memory = session.memory_of(rank);
  for (const Message& message : stage.receives) {
    group_of(message.peer).receives.push_back({index, rank, memory, message});
  }
  const std::vector<Client>& clients = session.clients();
  for (const Message& message : stage.sends) {
    group_of(message.peer).sends.push_back({index, rank, memory, message});
    bytes_sent_ += message.bytes;
    if (clients[message.peer.process].host != clients[rank.process].host) {
      bytes_sent_between_hosts_ += message.bytes;
    }
  }
  if (!stage.collective) return;
  collective_ = std::move(stage.collective);
  collective_memory_ = memory;
}

// Several pairs of ranks may share one pair of endpoints, so both ends order them alike.
void Exchange::finish() {
  for (Ends* ends : {&across_bus_, &between_gpus_, &by_nccl_, &by_host_}) {
    std::stable_sort(ends->sends.begin(), ends->sends.end(), [](const End& a, const End& b) {
      return std::pair(a.rank, a.message.peer) < std::pair(b.rank, b.message.peer);
    });
    std::stable_sort(ends->receives.begin(), ends->receives.end(), [](const End& a, const End& b) {
      return std::pair(a.message.peer, a.rank) < std::pair(b.message.peer, b.rank);
    });
  }
}

std::size_t Exchange::num_messages() const {
  return across_bus_.size() + between_gpus_.size() + by_nccl_.size() + by_host_.size();
}

void Exchange::run(const RunContext& context, const Queues& queues) const {
  if (collective_) run_collective(context, queues);
  if (num_messages() == 0) return;
  Resources& counters = context.resources;
  counters.count(&DeviceStats::exchanges);
  for (const Ends* ends : {&across_bus_, &between_gpus_, &by_nccl_, &by_host_}) {
    counters.count(&DeviceStats::messages_sent, std::ssize(ends->sends));
  }
  counters.count(&DeviceStats::bytes_sent, bytes_sent_);
  counters.count(&DeviceStats::bytes_sent_between_hosts, bytes_sent_between_hosts_);
  if (between_gpus_.size() > 0) run_between_gpus(context, queues);
  if (by_nccl_.size() > 0) {
    run_remote(by_nccl_, Memory::gpu(context.call->links().gpu()), context, queues);
  }
  if (by_host_.size() > 0) run_remote(by_host_, Memory::host(), context, queues);
  if (across_bus_.size() > 0) run_across_bus(context, queues);
}

void Exchange::run_collective(const RunContext& context, const Queues& queues) const {
  context.resources.count(&DeviceStats::native_collectives);
  Collectives& library = collective_memory_.is_gpu()
                             ? static_cast<Collectives&>(context.call->links().nccl())
                             : context.call->mpi();
  library.collective(*collective_, context.binding.pointer(0, collective_->input),
                     context.binding.pointer(0, collective_->output),
                     queues[collective_memory_].get());
}

void Exchange::run_across_bus(const RunContext& context, const Queues& queues) const {
  std::vector<BusCopy> copies;
  for (std::size_t i = 0; i < across_bus_.sends.size(); ++i) {
    const End& from = across_bus_.sends[i];
    const End& to = across_bus_.receives[i];
    const bool up = to.memory.is_gpu();
    copies.push_back({context.binding.pointer(to.index, to.message.address),
                      context.binding.pointer(from.index, from.message.address), to.message.bytes,
                      up ? Bound::kForGpu : Bound::kForHost, up ? to.memory : from.memory});
  }
  copy_across_bus(context.session, copies, queues);
}

void Exchange::run_between_gpus(const RunContext& context, const Queues& queues) const {
  const auto wires = [&](const std::vector<End>& ends) {
    std::vector<Wire> result;
    result.reserve(ends.size());
    for (const End& end : ends) {
      result.push_back({context.session.memory_of(end.message.peer).ordinal,
                        context.binding.pointer(end.index, end.message.address), end.message.bytes,
                        queues[end.memory].get(), end.memory.ordinal});
    }
    return result;
  };
  context.own_gpus->exchange(wires(between_gpus_.sends), wires(between_gpus_.receives));
  for (const End& end : between_gpus_.sends) count_carried(LinkKind::kNccl, end.message.bytes);
}

// A message that lies in other memory than the link's takes a detour through that. One that goes
// to several peers takes it once.
void Exchange::run_remote(const Ends& ends, Memory carrier, const RunContext& context,
                          const Queues& queues) {
  using Detours = std::map<std::pair<void*, std::int64_t>, std::int64_t>;  // To the offset.
  Detours outward;
  Detours homeward;
  std::int64_t detour_bytes = 0;
  const auto home_of = [&](const End& end) {
    return std::pair(context.binding.pointer(end.index, end.message.address), end.message.bytes);
  };
  for (const bool sent : {true, false}) {
    for (const End& end : sent ? ends.sends : ends.receives) {
      if (end.memory != carrier &&
          (sent ? outward : homeward).emplace(home_of(end), detour_bytes).second) {
        detour_bytes += end.message.bytes;
      }
    }
  }
  const QueuePtr& queue = queues[carrier];
  Buffer stopover(carrier, detour_bytes, context.resources.allocator, queue);
  char* const stop = static_cast<char*>(stopover.data());
  const auto wires = [&](const std::vector<End>& some, const Detours& detours) {
    std::vector<Wire> result;
    result.reserve(some.size());
    for (const End& end : some) {
      void* data = end.memory == carrier ? home_of(end).first : stop + detours.at(home_of(end));
      result.push_back({end.message.peer.process, data, end.message.bytes, queue.get()});
    }
    return result;
  };
  Communicator::Call& call = *context.call;
  const auto copy = [&](const Detours& detours, bool out) {
    std::vector<BusCopy> copies;
    for (const auto& [home, offset] : detours) {
      copies.push_back({out ? stop + offset : home.first, out ? home.first : stop + offset,
                        home.second, out == carrier.is_gpu() ? Bound::kForGpu : Bound::kForHost,
                        Memory::gpu(call.links().gpu())});
    }
    copy_across_bus(context.session, copies, queues);
  };

  const std::vector<Wire> sends = wires(ends.sends, outward);
  const std::vector<Wire> receives = wires(ends.receives, homeward);
  copy(outward, true);
  try {
    carrier.is_gpu() ? call.links().nccl().exchange(sends, receives)
                     : call.exchange(sends, receives);
  } catch (...) {
    stopover.abandon();
    throw;
  }
  copy(homeward, false);
  for (const Wire& wire : sends) {
    count_carried(carrier.is_gpu() ? LinkKind::kNccl : call.host_link(wire.peer), wire.bytes);
  }
}

}  // namespace shardmesh
