#include "shardmesh/sync/data/parcels.h"

#include <array>

#include "shardmesh/checkpoint/checksum.h"

namespace shardmesh::sync {
namespace {

/// Stretches start on this, which keeps copies on their quick paths.
constexpr std::int64_t kAlignment = 128;

std::int64_t distance(const void* from, const void* to) {
  return reinterpret_cast<std::intptr_t>(to) - reinterpret_cast<std::intptr_t>(from);
}

}  // namespace

void Copies::add(const Span& from, const Span& to) {
  if (bases_.empty()) bases_ = {from.data, to.data};
  ops_.push_back({from.sizes,
                  {{{0, distance(bases_[0], from.data)}, from.strides}},
                  {{{1, distance(bases_[1], to.data)}, to.strides}},
                  from.dtype,
                  to.dtype});
  ops_.back().sort_dims();
}

void Copies::run(Memory memory, const QueuePtr& queue) {
  if (empty()) return;
  if (!program_) {
    program_ = backend(memory).compile(ops_, bases_, Pointers::kFixed);
    ops_ = std::vector<BoxOp>();
  }
  program_->run(bases_, queue);
}

Parcels::Parcels(Memory memory, const std::vector<Item>& items, std::int64_t limit, Way way) {
  if (items.empty()) return;
  anchor_ = items[0].span.data;
  alignas(kVectorBytes) static char any_place = 0;
  const std::array<void*, 2> bases = {anchor_, &any_place};
  std::vector<BoxOp> ops;
  Parcel parcel;
  std::int64_t used = 0;
  const auto seal = [&] {
    parcel.program =
        backend(memory).compile(std::exchange(ops, {}), bases, Pointers::kSameAlignment);
    parcels_.push_back(std::exchange(parcel, {}));
    used = 0;
  };

  for (std::size_t i = 0; i < items.size(); ++i) {
    const auto& [span, packed] = items[i];
    const std::int64_t element = size_of(packed);
    const std::int64_t count = num_elements(span.sizes);
    // An item is cut between its rows, unless those are long.
    const std::int64_t row = span.sizes.empty() ? 1 : span.sizes.back();
    const std::int64_t unit = row * element <= limit / 16 ? row : kAlignment;
    for (std::int64_t done = 0; done < count;) {
      const std::int64_t room = (limit - used) / element;
      const std::int64_t taken = count - done <= room ? count - done : room / unit * unit;
      if (taken == 0) {
        seal();
        continue;
      }
      BoxOp op{span.sizes,
               {{{0, distance(anchor_, span.data)}, span.strides}},
               {dense_operand({1, used - done * element}, span.sizes, packed)},
               span.dtype,
               packed};
      if (way == Way::kUnpack) {
        std::swap(op.sources, op.destinations);
        std::swap(op.from, op.to);
      }
      op.merge_dims();
      append_part(std::move(op), {done, done + taken}, ops);
      parcel.stretches.push_back({i, {used, used + taken * element}});
      used = round_up(used + taken * element, kAlignment);
      done += taken;
    }
  }
  seal();
}

std::int64_t Parcels::bytes(std::size_t parcel) const {
  return parcels_.at(parcel).stretches.back().bytes.stop;
}

void Parcels::run(std::size_t parcel, char* place, const QueuePtr& queue) const {
  const std::array<void*, 2> bases = {anchor_, place};
  parcels_.at(parcel).program->run(bases, queue);
}

std::vector<std::uint32_t> Parcels::checksums(std::size_t parcel, const char* place) const {
  std::vector<std::uint32_t> sums;
  for (const auto& [item, bytes] : parcels_.at(parcel).stretches) {
    sums.push_back(
        checkpoint::crc32c({place + bytes.start, static_cast<std::size_t>(bytes.size())}));
  }
  return sums;
}

std::size_t Parcels::item_of(std::size_t parcel, std::size_t stretch) const {
  return parcels_.at(parcel).stretches.at(stretch).item;
}

}  // namespace shardmesh::sync
