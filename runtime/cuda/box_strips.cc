#include "shardmesh/runtime/cuda/box_strips.h"

#include <algorithm>
#include <array>

namespace shardmesh::box {
namespace {

/// The longest strips that leave few thread blocks with nothing to do, and all the blocks.
std::pair<std::uint32_t, std::int64_t> choose_strip_bits(std::span<const Course> courses) {
  constexpr std::int64_t kTilesPerIdleBlock = 12;
  std::array<std::int64_t, kMostStripBits + 1> blocks{};
  for (const Course& course : courses) {
    const std::uint32_t last = (course.items - 1) / course.tile_items;
    for (std::uint32_t bits = 0; bits < blocks.size(); ++bits)
      blocks[bits] += ((last >> bits) + 1) << bits;
  }
  std::uint32_t bits = kMostStripBits;
  while ((blocks[bits] - blocks[0]) * kTilesPerIdleBlock > blocks[0]) --bits;
  return {bits, blocks[bits]};
}

std::int64_t offset_of(const Job& job, const View& view, std::uint32_t item) {
  std::int64_t offset = view.offset;
  for (std::uint32_t d = 0; d + 1 < job.rank; ++d) {
    const std::uint32_t outer = job.extents[d].divide(item);
    offset += std::int64_t{item - outer * job.extents[d].value} * view.strides[d];
    item = outer;
  }
  return offset + std::int64_t{item} * view.strides[job.rank - 1];
}

}  // namespace

void cut_into_strips(std::span<const Course> courses, Table& table) {
  const auto [bits, blocks] = choose_strip_bits(courses);
  struct Placed {
    std::uint64_t address;  // With the base in its high bits.
    Strip strip;
  };
  std::vector<Placed> placed;
  placed.reserve(blocks >> bits);
  for (std::uint32_t job = 0; job < courses.size(); ++job) {
    const Course& course = courses[job];
    const View& anchor = table.views[course.anchor];
    const std::uint32_t step = course.tile_items << bits;
    for (std::uint32_t first = 0; first < course.items; first += step) {
      placed.push_back({(static_cast<std::uint64_t>(anchor.base) << 40U) +
                            offset_of(table.jobs[job], anchor, first),
                        {job, course.first_view, first, std::min(step, course.items - first),
                         course.tile_items}});
    }
  }
  if (!std::ranges::is_sorted(placed, {}, &Placed::address))
    std::ranges::stable_sort(placed, {}, &Placed::address);

  // Jobs that interleave in memory take turns tile by tile, which keeps to few of its pages at
  // once.
  constexpr std::uint32_t kBraidBits = 3;
  constexpr std::size_t kFewStrips = 128;
  std::size_t changes = 0;
  for (std::size_t s = 1; s < placed.size(); ++s)
    changes += placed[s].strip.job != placed[s - 1].strip.job ? 1 : 0;
  const bool braids = bits > 0 && placed.size() > kFewStrips && 2 * changes > placed.size();
  const std::uint32_t braid_bits = braids ? kBraidBits : 0;
  table.strips.resize(round_up(std::ssize(placed), 1 << braid_bits));
  std::ranges::transform(placed, table.strips.begin(), &Placed::strip);
  table.grid = {static_cast<std::uint32_t>(table.strips.size()), bits, braid_bits};
}

}  // namespace shardmesh::box
