#include "shardmesh/generate/generate.h"

#include <algorithm>

#include "shardmesh/generate/work.h"
#include "shardmesh/runtime/cpu/clones.h"
#include "shardmesh/runtime/cpu/thread_pool.h"

namespace shardmesh {
namespace {

/// Groups that lie wholly within a row. With no test in the loop, it is vectorised.
template <class Distribution>
SHARDMESH_CLONES [[gnu::flatten]] void write_groups(Generator generator, std::uint64_t first,
                                                    std::uint64_t count,
                                                    typename Distribution::Element* to) {
  for (std::uint64_t g = 0; g < count; ++g) {
    const auto values = Distribution::draw(generator, first + g);
#pragma GCC unroll 16
    for (std::size_t i = 0; i < values.size(); ++i) to[g * values.size() + i] = values[i];
  }
}

template <class Distribution>
void write_slots(const Generator& generator, const GeneratedBox& box, std::uint64_t first,
                 std::uint64_t stop) {
  using Slots = generation::Slots<Distribution>;
  const Slots slots(box);
  for (std::uint64_t r = first / slots.per_row(); r * slots.per_row() < stop; ++r) {
    const auto row = slots.row(r);
    const std::uint64_t lead = row.global_start % Slots::kGroup;
    const std::uint64_t end = std::min(stop - r * slots.per_row(), slots.per_row());
    const std::uint64_t whole_end = std::min(end, (lead + box.row_length) / Slots::kGroup);
    std::uint64_t slot = first - std::min(first, r * slots.per_row());
    if (slot == 0 && lead > 0) slots.write(generator, row, slot++);
    if (slot < whole_end) {
      write_groups<Distribution>(generator, row.global_start / Slots::kGroup + slot,
                                 whole_end - slot, row.data + (slot * Slots::kGroup - lead));
      slot = whole_end;
    }
    for (; slot < end; ++slot) slots.write(generator, row, slot);
  }
}

template <class Distribution>
void generate_on_cpu(const Generator& generator, std::span<const GeneratedBox> boxes) {
  using Slots = generation::Slots<Distribution>;
  constexpr std::uint64_t kTaskSlots = 16384;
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
    const auto [box, first] = tasks[t];
    write_slots<Distribution>(generator, *box, first,
                              std::min(first + kTaskSlots, Slots(*box).size()));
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
