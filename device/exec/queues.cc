#include "shardmesh/device/exec/queues.h"

#include <algorithm>

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {

Queues::Queues(std::string_view operation, const Streams& streams,
               const std::vector<Memory>& memories) {
  for (const Memory memory : memories) {
    if (!memory.is_gpu()) continue;
    Stream stream = streams.size() == 1 ? streams[0] : Stream{};
    const bool shared = stream != Stream{} && !gpus_.empty();
    if (shared || (streams.size() > 1 && memory.ordinal >= std::ssize(streams))) {
      fail("{}: the work spans {}, which none of the {} streams is for; give one for each GPU",
           operation, memory.to_string(), streams.size());
    }
    if (streams.size() > 1) stream = streams[memory.ordinal];
    gpus_.emplace_back(memory, backend(memory).queue(stream));
  }
}

const QueuePtr& Queues::operator[](Memory memory) const {
  static const QueuePtr none;
  for (const auto& gpu : gpus_) {
    if (gpu.first == memory) return gpu.second;
  }
  return none;
}

bool Queues::capturing() const {
  return std::any_of(gpus_.begin(), gpus_.end(), [](auto& gpu) { return gpu.second->capturing(); });
}

Queues Queues::fork() const {
  mark();
  Queues side;
  for (const auto& gpu : gpus_) {
    side.gpus_.emplace_back(gpu.first, backend(gpu.first).side_queue(gpu.second));
    side.gpus_.back().second->wait_for(*gpu.second);
  }
  return side;
}

void Queues::join(const Queues& fork) const {
  fork.mark();
  for (const auto& gpu : gpus_) gpu.second->wait_for(*fork[gpu.first]);
}

void Queues::meet() const {
  Queue& first = *gpus_[0].second;
  const auto others = std::span(gpus_).subspan(1);
  for (const auto& gpu : others) {
    gpu.second->mark();
    first.wait_for(*gpu.second);
  }
  first.mark();
  for (const auto& gpu : others) gpu.second->wait_for(first);
}

void Queues::mark() const {
  for (const auto& gpu : gpus_) {
    if (!gpu.second->capturing()) gpu.second->mark();
  }
}

void Queues::await_mark(const Session& session) const {
  for (const auto& gpu : gpus_) session.wait(*gpu.second->marker());
}

}  // namespace shardmesh
