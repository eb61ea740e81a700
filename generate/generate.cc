#include "shardmesh/generate/generate.h"

#include <algorithm>

#include "shardmesh/generate/work.h"
#include "shardmesh/runtime/cpu/thread_pool.h"

namespace shardmesh {
namespace {

template <class Distribution>
void generate_on_cpu(const Generator& generator, std::span<const GeneratedBox> boxes) {
  using Slots = generation::Slots<Distribution>;
  constexpr std::uint64_t kTaskSlots = std::uint64_t{1} << 14;
  struct Task {
    const GeneratedBox* box;
    std::uint64_t first;
  };
  std::vector<Task> tasks;
  std::uint64_t total = 0;
  for (const GeneratedBox& box : boxes) {
    const std::uint64_t size = Slots(box).size();
    for (std::uint64_t first = 0; first < size; first += kTaskSlots) tasks.push_back({&box, first});
    total += size;
  }
  const auto run = [&](std::size_t t) {
    // Copies, which the stores cannot alias.
    const Generator own = generator;
    const GeneratedBox box = *tasks[t].box;
    const Slots slots(box);
    const std::uint64_t stop = std::min(tasks[t].first + kTaskSlots, slots.size());
    for (std::uint64_t at = tasks[t].first; at < stop;) {
      const auto row = slots.row(at / slots.per_row());
      for (std::uint64_t slot = at % slots.per_row(); slot < slots.per_row() && at < stop;
           ++slot, ++at) {
        slots.write(own, row, slot);
      }
    }
  };
  if (total > kTaskSlots) return parallel_for(tasks.size(), run);
  for (std::size_t t = 0; t < tasks.size(); ++t) run(t);
}

}  // namespace

std::int64_t generate(const Generator& generator, std::span<const GeneratedBox> boxes,
                      Memory memory, const QueuePtr& queue) {
  if (boxes.empty()) return 0;
  if (memory.is_gpu()) return generate_on_gpu(generator, boxes, memory.ordinal, queue);
  generation::visit_distribution(generator, [&](auto distribution) {
    generate_on_cpu<decltype(distribution)>(generator, boxes);
  });
  return 1;
}

}  // namespace shardmesh
