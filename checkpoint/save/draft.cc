#include "shardmesh/checkpoint/save/draft.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "shardmesh/checkpoint/folder.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/layout/axis_roles.h"
#include "shardmesh/layout/partition.h"

namespace shardmesh::checkpoint {
namespace {

std::vector<Writer> writers_by_position(const Placement& placement) {
  std::vector<Writer> writers;
  std::map<std::int32_t, std::int32_t> counts;
  for (const Slot& slot : placement.slots()) {
    writers.emplace_back(slot.rank.process, counts[slot.rank.process]++);
  }
  return writers;
}

/// Sets the tensor's grid, and returns each shard's position in the first replica.
Dims cut(const Layout& layout, StoredTensor& tensor) {
  Dims positions = {0};
  if (num_elements(tensor.shape) == 0) return positions;
  for (std::int64_t d = 0; d < std::ssize(tensor.shape); ++d) {
    const Partition partition(layout.mesh(), layout.split(d), tensor.shape[d]);
    Pieces& pieces = tensor.grid[d] = {};
    Dims offsets;
    for (std::int64_t piece = 0; piece < partition.num_pieces(); ++piece) {
      std::vector<Range> ranges = partition.ranges(piece, /*own=*/true);
      if (ranges.empty()) continue;
      pieces.push_back(std::move(ranges));
      offsets.push_back(partition.position_of(piece));
    }
    Dims longer;
    for (const std::int64_t position : positions) {
      for (const std::int64_t offset : offsets) longer.push_back(position + offset);
    }
    positions = std::move(longer);
  }
  return positions;
}

}  // namespace

Layout stored_layout(const Layout& layout, const Dims& shape) {
  std::vector<Split> splits = layout.splits();
  for (std::size_t d = 0; d < splits.size(); ++d) {
    const std::int64_t block =
        splits[d].blocks.empty() ? splits[d].block : std::ranges::min(splits[d].blocks);
    if (splits[d].rule == SplitRule::kCyclic && shape[d] / block > limits::kSegments)
      splits[d] = {splits[d].axes};
  }
  if (splits == layout.splits() && layout.partial().axes.empty()) return layout;
  return {std::move(splits), layout.mesh(), {}, layout.type()};
}

Draft::Draft(const std::vector<Placed>& tensors, bool from_first_replica) {
  struct Turns {
    std::vector<Writer> writer_at;
    std::unordered_map<std::int32_t, std::int64_t> loads;  // Bytes, by process.
  };
  std::unordered_map<std::uint64_t, Turns> by_placement;
  std::map<Writer, std::size_t> files;
  for (const Placed& placed : tensors) {
    const Layout layout = stored_layout(placed.layout, placed.shape);
    Turns& turns = by_placement[placed.placement.hash()];
    std::vector<Writer>& writer_at = turns.writer_at;
    if (writer_at.empty()) writer_at = writers_by_position(placed.placement);
    StoredTensor& tensor = catalog.tensors.emplace_back(
        StoredTensor::whole(placed.name, placed.dtype, placed.shape, {}));
    tensor.layout = layout.summary();
    Dims& places = positions.emplace_back(cut(layout, tensor));
    tensor.shards.resize(places.size());

    // The replica whose first process has had the least to write takes the whole tensor.
    const AxisSet replicas = replica_axes(layout);
    const auto load_at = [&](std::int64_t offset) {
      return turns.loads[writer_at[places[0] + offset].first];
    };
    std::int64_t chosen = 0;
    for (std::int64_t r = 1; !from_first_replica && r < replicas.size(); ++r) {
      if (load_at(replicas.offset_of(r)) < load_at(chosen)) chosen = replicas.offset_of(r);
    }
    for (std::size_t s = 0; s < places.size(); ++s) {
      const Writer writer = writer_at[places[s] += chosen];
      turns.loads[writer.first] += tensor.shard_bytes(s);
      tensor.shards[s].file = files.try_emplace(writer, files.size()).first->second;
    }
  }

  // Renumbers the files in the order of their devices.
  std::vector<std::size_t> numbers(files.size());
  for (const auto& [writer, file] : files) {
    numbers[file] = writers.size();
    writers.push_back(writer);
  }
  for (StoredTensor& tensor : catalog.tensors) {
    for (StoredShard& shard : tensor.shards) shard.file = numbers[shard.file];
  }
  catalog.files.resize(files.size());
}

void Draft::place_in(const std::string& folder, std::string_view generation,
                     const std::vector<std::int32_t>& members) {
  catalog.folder = folder;
  for (std::size_t f = 0; f < writers.size(); ++f) {
    const auto member = std::ranges::lower_bound(members, writers[f].first) - members.begin();
    catalog.files[f].name = shard_name(writers[f].second * members.size() + member, generation);
  }
}

std::vector<std::size_t> Draft::files_of(std::int32_t process) const {
  std::vector<std::size_t> files;
  for (std::size_t f = 0; f < writers.size(); ++f) {
    if (writers[f].first == process) files.push_back(f);
  }
  return files;
}

std::size_t next_file_number(const Catalog& catalog) {
  std::size_t next = 0;
  for (const StoredFile& file : catalog.files)
    next = std::max(next, std::stoul(file.name.substr(file.name.find('-') + 1)) + 1);
  return next;
}

void add_ties(Catalog& catalog, const std::vector<std::pair<std::string, std::string>>& ties) {
  std::vector<StoredTensor> added;
  added.reserve(ties.size());
  for (const auto& [name, stored] : ties) added.emplace_back(*catalog.find(stored)).name = name;
  std::ranges::move(added, std::back_inserter(catalog.tensors));
  catalog.sort_tensors();
}

}  // namespace shardmesh::checkpoint
