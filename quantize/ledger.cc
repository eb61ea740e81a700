#include "shardmesh/quantize/ledger.h"

#include <algorithm>
#include <numeric>

namespace shardmesh::quantize {

Ledger::Ledger(const ConversionInputs& inputs) : inputs_(inputs) {}

Round& Ledger::round(std::size_t index) {
  if (index >= plan_.rounds.size()) plan_.rounds.resize(index + 1);
  return plan_.rounds[index];
}

std::size_t Ledger::fence() {
  cursors_.clear();
  return first_round_ = plan_.rounds.size();
}

std::size_t Ledger::book(const std::map<Rank, std::int64_t>& bytes) {
  std::size_t chosen = first_round_;
  for (const auto& [rank, more] : bytes) {
    const Cursor cursor = cursors_[rank];
    chosen = std::max(chosen, cursor.round + (cursor.bytes + more > staging_budget() ? 1 : 0));
  }
  for (const auto& [rank, more] : bytes) {
    Cursor& cursor = cursors_[rank];
    cursor = {chosen, (cursor.round == chosen ? cursor.bytes : 0) + more};
  }
  round(chosen);
  return chosen;
}

std::size_t Ledger::add_staging(std::size_t host, DType dtype) {
  const Operand& like = operand(host);
  plan_.stagings.push_back({{{}, dtype, like.layout, like.placement}, {}});
  return inputs_.operands.size() + plan_.stagings.size() - 1;
}

Ledger::Room Ledger::reserve(std::size_t round, std::size_t host, DType dtype, bool outbound,
                             std::int64_t position, std::int64_t elements) {
  const auto [entry, added] = slab_numbers_.try_emplace({round, host, dtype, outbound});
  if (added) {
    entry->second = add_staging(host, dtype);
    const Layout& layout = operand(host).layout;
    std::vector<std::string> axes;
    for (const Split& split : layout.splits())
      axes.insert(axes.end(), split.axes.begin(), split.axes.end());
    const AxisSet pieces(layout.mesh(), axes);
    slabs_.emplace(entry->second,
                   Slab{round, host, dtype, outbound, axes, pieces, Dims(pieces.size()), {}});
  }
  Slab& slab = slabs_.at(entry->second);
  const std::int64_t piece = slab.pieces.index_of(position);
  const Room room{entry->second, piece, slab.sizes[piece]};
  slab.sizes[piece] += round_up(elements, kAlignment / size_of(dtype));
  return room;
}

void Ledger::ship(const Room& room, std::size_t other, const std::optional<Fill>& fill,
                  Regions regions) {
  if (!regions.empty())
    slabs_.at(room.slab).consignments.push_back({room, other, fill, std::move(regions)});
}

std::int64_t Ledger::table_bytes(std::size_t host, std::int64_t entries) const {
  return round_up(entries * size_of(DType::kInt32), kAlignment) *
         operand(host).placement.most_positions_per_rank();
}

std::size_t Ledger::add_table(std::size_t host, std::int64_t entries, bool pending) {
  const std::size_t tensor = add_staging(host, DType::kInt32);
  auto& [table, offsets] = plan_.stagings.back();
  table.shape = {entries};
  if (const Mesh mesh = table.layout.mesh(); !table.layout.is_single_device()) {
    table.layout = pending && mesh.size() > 1
                       ? Layout({Split{}}, mesh, {mesh.dim_names(), Reduction::kMax})
                       : Layout::replicated(mesh, 1);
  }
  for (const Slot& slot : table.placement.slots()) {
    std::int64_t& used = table_bytes_[slot.rank];
    offsets.push_back(used);
    used += round_up(entries * size_of(DType::kInt32), kAlignment);
    most_table_bytes_[slot.rank] = std::max(most_table_bytes_[slot.rank], used);
  }
  return tensor;
}

void Ledger::close(std::size_t tensor, Slab& slab, std::map<Rank, std::int64_t>& used) {
  auto& [staging, offsets] = plan_.stagings[tensor - inputs_.operands.size()];
  Dims starts(slab.sizes.size());
  std::exclusive_scan(slab.sizes.begin(), slab.sizes.end(), starts.begin(), std::int64_t{0});
  staging.shape = {starts.back() + slab.sizes.back()};
  if (!staging.layout.is_single_device()) {
    const Split split = slab.axes.empty() ? Split{} : Split{.axes = slab.axes, .sizes = slab.sizes};
    staging.layout = Layout({split}, staging.layout.mesh());
  }
  for (std::int64_t position = 0; position < staging.placement.size(); ++position) {
    const Rank& rank = staging.placement[position].rank;
    offsets.push_back(most_table_bytes_[rank] + used[rank]);
    used[rank] += slab.sizes[slab.pieces.index_of(position)] * size_of(slab.dtype);
  }

  std::map<std::pair<std::size_t, std::optional<Fill>>, Regions> by_other;
  for (Consignment& consignment : slab.consignments) {
    Regions& regions = by_other[{consignment.other, consignment.fill}];
    for (Region& region : consignment.regions) {
      (slab.outbound ? region.from : region.to) +=
          starts[consignment.room.piece] + consignment.room.first;
      regions.push_back(std::move(region));
    }
  }
  for (auto& [other, regions] : by_other) {
    if (slab.outbound) {
      round(slab.round).outbound.push_back({tensor, other.first, {}, std::move(regions)});
    } else {
      round(slab.round).inbound.push_back({other.first, tensor, other.second, std::move(regions)});
    }
  }
}

ConversionPlan Ledger::finish() && {
  std::vector<std::map<Rank, std::int64_t>> used(plan_.rounds.size());
  for (auto& [tensor, slab] : slabs_) close(tensor, slab, used[slab.round]);
  return std::move(plan_);
}

}  // namespace shardmesh::quantize
