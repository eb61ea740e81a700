#include "shardmesh/device/exec/exchange.h"

#include <algorithm>
#include <utility>

#include "shardmesh/runtime/buffer.h"

namespace shardmesh {
namespace {

/// A copy to or from pageable host memory blocks until its stream gets there, past any deadline.
/// So the work before it is waited for first.
void drain(const RunContext& context, const Queues& queues) {
  queues.mark();
  for (const auto& gpu : queues.gpus()) context.world.wait(*gpu.second->marker());
}

}  // namespace

void Exchange::add(const World& world, std::size_t index, const Rank& rank, Stage& stage) {
  const auto group_of = [&](const Rank& peer) -> Ends& {
    if (peer.process != rank.process) return remote_;
    return peer.kind == rank.kind ? between_gpus_ : across_bus_;
  };
  const Memory memory = world.memory_of(rank);
  for (const Message& message : stage.receives) {
    group_of(message.peer).receives.push_back({index, rank, memory, message});
  }
  for (const Message& message : stage.sends) {
    group_of(message.peer).sends.push_back({index, rank, memory, message});
    bytes_sent_ += message.bytes;
    if (message.peer.process == rank.process) continue;
    const std::vector<Client>& clients = world.job()->topology().clients;
    if (clients[message.peer.process].host != clients[rank.process].host) {
      bytes_sent_between_hosts_ += message.bytes;
    }
  }
  if (stage.collective) collective_ = std::move(stage.collective);
}

// Several pairs of ranks may share one pair of endpoints, so both ends order them alike.
void Exchange::finish() {
  for (Ends* ends : {&across_bus_, &between_gpus_, &remote_}) {
    std::stable_sort(ends->sends.begin(), ends->sends.end(), [](const End& a, const End& b) {
      return std::pair(a.rank, a.message.peer) < std::pair(b.rank, b.message.peer);
    });
    std::stable_sort(ends->receives.begin(), ends->receives.end(), [](const End& a, const End& b) {
      return std::pair(a.message.peer, a.rank) < std::pair(b.message.peer, b.rank);
    });
  }
}

std::size_t Exchange::size() const {
  return 2 * (across_bus_.sends.size() + between_gpus_.sends.size()) + remote_.sends.size() +
         remote_.receives.size();
}

void* Exchange::pointer(const RunContext& context, std::size_t index, Address address) {
  void* base = address.base == kScratchBase ? context.scratch[index] : context.bases[address.base];
  return static_cast<char*>(base) + address.offset;
}

void Exchange::run(const RunContext& context, const Queues& queues) const {
  Resources& counters = context.resources;
  if (collective_) {
    ++counters.native_collectives;
    context.transport->collective(*collective_, pointer(context, 0, collective_->input),
                                  pointer(context, 0, collective_->output),
                                  queues[context.carrier].get());
  }
  if (size() == 0) return;
  ++counters.exchanges;
  counters.messages_sent +=
      std::ssize(across_bus_.sends) + std::ssize(between_gpus_.sends) + std::ssize(remote_.sends);
  counters.bytes_sent += bytes_sent_;
  counters.bytes_sent_between_hosts += bytes_sent_between_hosts_;
  if (!between_gpus_.sends.empty()) run_between_gpus(context, queues);
  if (!remote_.sends.empty() || !remote_.receives.empty()) run_remote(context, queues);
  if (!across_bus_.sends.empty()) run_across_bus(context, queues);
}

void Exchange::run_across_bus(const RunContext& context, const Queues& queues) const {
  drain(context, queues);
  for (std::size_t i = 0; i < across_bus_.sends.size(); ++i) {
    const End& from = across_bus_.sends[i];
    const End& to = across_bus_.receives[i];
    const Memory gpu = from.memory.is_gpu() ? from.memory : to.memory;
    backend(gpu).copy(pointer(context, to.index, to.message.address),
                      pointer(context, from.index, from.message.address), to.message.bytes,
                      queues[gpu]);
  }
  drain(context, queues);
}

void Exchange::run_between_gpus(const RunContext& context, const Queues& queues) const {
  const auto wires = [&](const std::vector<End>& ends) {
    std::vector<Wire> result;
    result.reserve(ends.size());
    for (const End& end : ends) {
      result.push_back({{.gpu = end.memory.ordinal},
                        {.gpu = context.world.memory_of(end.message.peer).ordinal},
                        pointer(context, end.index, end.message.address),
                        end.message.bytes,
                        queues[end.memory].get()});
    }
    return result;
  };
  context.transport->exchange(wires(between_gpus_.sends), wires(between_gpus_.receives));
}

// A message that lies in other memory than the transport's takes a detour through that.
void Exchange::run_remote(const RunContext& context, const Queues& queues) const {
  struct Detour {
    void* home;
    void* stop;
    std::int64_t bytes;
  };
  std::int64_t detour_bytes = 0;
  for (const auto* ends : {&remote_.sends, &remote_.receives}) {
    for (const End& end : *ends)
      detour_bytes += end.memory != context.carrier ? end.message.bytes : 0;
  }
  const QueuePtr& queue = queues[context.carrier];
  const auto stopover = detour_bytes == 0
                            ? nullptr
                            : std::make_shared<Buffer>(context.carrier, detour_bytes,
                                                       context.resources.allocator, queue);
  char* next = stopover ? static_cast<char*>(stopover->data()) : nullptr;
  const auto wires = [&](const std::vector<End>& ends, std::vector<Detour>& detours) {
    std::vector<Wire> result;
    result.reserve(ends.size());
    for (const End& end : ends) {
      void* data = pointer(context, end.index, end.message.address);
      if (end.memory != context.carrier) {
        detours.push_back({data, next, end.message.bytes});
        data = std::exchange(next, next + end.message.bytes);
      }
      result.push_back(
          {{end.rank.process}, {end.message.peer.process}, data, end.message.bytes, queue.get()});
    }
    return result;
  };
  const auto copy = [&](const std::vector<Detour>& detours, bool homeward) {
    if (detours.empty()) return;
    const Memory gpu = Memory::gpu(context.world.job()->gpu());
    drain(context, queues);
    for (const Detour& d : detours) {
      backend(gpu).copy(homeward ? d.home : d.stop, homeward ? d.stop : d.home, d.bytes,
                        queues[gpu]);
    }
    drain(context, queues);
  };

  std::vector<Detour> outward;
  std::vector<Detour> homeward;
  const std::vector<Wire> sends = wires(remote_.sends, outward);
  const std::vector<Wire> receives = wires(remote_.receives, homeward);
  copy(outward, false);
  try {
    context.transport->exchange(sends, receives);
  } catch (...) {
    if (stopover) stopover->abandon();
    throw;
  }
  copy(homeward, true);
}

}  // namespace shardmesh
