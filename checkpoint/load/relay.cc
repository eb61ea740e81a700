#include "shardmesh/checkpoint/load/relay.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_map>

#include "shardmesh/checkpoint/load/destinations.h"
#include "shardmesh/checkpoint/work.h"
#include "shardmesh/collectives/links.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/device/views.h"
#include "shardmesh/layout/axis_roles.h"
#include "shardmesh/layout/partition.h"

namespace shardmesh::checkpoint {
namespace {

/// Two bands that meet inside a shard both read the chunk there. This keeps that under 4%.
constexpr std::int64_t kShortestCut = 32 * kChunkBytes;
/// Bounds the plan of one relayout.
constexpr std::size_t kMostLegs = 4096;

/// The first dimension that can be cut; its indices are the *rows*.
std::size_t dimension_of_rows(const Dims& shape) {
  const auto first = std::ranges::find_if(shape, [](std::int64_t size) { return size > 1; });
  return first != shape.end() ? first - shape.begin() : 0;
}

std::int64_t bytes_in_row(const Order& order, std::size_t dim) {
  const Dims& shape = order.out.shape();
  return num_elements(shape) / shape[dim] * size_of(order.out.dtype());
}

/// Whether each stored piece lies within one piece of the partition.
bool follows_shards(const Partition& partition, const Pieces& stored) {
  return std::ranges::all_of(stored, [&](const std::vector<Range>& piece) {
    const std::int64_t holder = partition.find(piece[0].start).piece;
    return std::ranges::all_of(piece, [&](Range range) {
      const Partition::Spot spot = partition.find(range.start);
      return spot.piece == holder && range.stop <= spot.range.stop;
    });
  });
}

/// The rows in each band. Bands end where shards do, and inside one only if that is large.
Dims cut_into_bands(const Catalog& catalog, const Order& order, std::size_t dim,
                    std::int64_t readers) {
  const StoredTensor& stored = *order.reading.stored;
  const std::int64_t rows = order.out.shape()[dim];
  const std::int64_t row = bytes_in_row(order, dim);
  const std::int64_t most = std::max<std::int64_t>(kBatchBytes / row, 1);
  const std::int64_t fair = std::min(std::max(ceil_div(rows, readers), kChunkBytes / row), most);
  const std::int64_t across = std::ssize(stored.shards) / std::ssize(stored.grid[dim]);
  const std::int64_t stored_row = row / size_of(order.out.dtype()) * size_of(stored.dtype);
  const std::int64_t least =
      catalog.has_checksums() ? ceil_div(kShortestCut * across, stored_row) : 1;

  std::set<std::int64_t> stops = {rows};
  // Packed codes have fewer columns than their values, which may be what is cut.
  for (const std::vector<Range>& piece : stored.grid[dim]) {
    for (const Range range : piece) stops.insert(range.stop * (rows / stored.shape[dim]));
  }
  Dims bands;
  std::int64_t start = 0;
  for (const std::int64_t stop : stops) {
    const std::int64_t size = stop - std::exchange(start, stop);
    if (!bands.empty() && bands.back() + size <= fair) {
      bands.back() += size;
      continue;
    }
    const std::int64_t count =
        std::max(std::min(ceil_div(size, fair), size / least), ceil_div(size, most));
    for (std::int64_t b = 0; b < count; ++b) bands.push_back(size / count + (b < size % count));
  }
  return bands;
}

}  // namespace

Relay::Relay(const Session& session, Mesh mesh)
    : mesh_(std::move(mesh)),
      placement_(session.bind(kLoad, mesh_)->placement),
      self_(session.self()),
      fingerprint_(placement_.hash()) {
  std::set<std::int32_t> processes;
  for (std::int64_t position = 0; position < placement_.size(); ++position) {
    if (processes.insert(placement_[position].rank.process).second) readers_.push_back(position);
  }
  // The store is slower than any file system.
  has_fast_links_ = processes.size() > 1 && processes.contains(self_) &&
                    (placement_[0].rank.kind == DeviceKind::kGpu ||
                     std::ranges::none_of(processes, [&](std::int32_t process) {
                       return process != self_ &&
                              session.links()->map().host_link(self_, process) == LinkKind::kStore;
                     }));
}

bool Relay::would_save_reads(const Order& order) const {
  const Layout& layout = order.out.tensors()[0].layout();
  const Dims& shape = order.out.shape();
  if (!has_fast_links_ || order.out.mosaic() || !layout.partial().axes.empty() || shape.empty() ||
      num_elements(shape) == 0) {
    return false;
  }
  const std::size_t rows = dimension_of_rows(shape);
  if (bytes_in_row(order, rows) > 4 * kBatchBytes) return false;

  const AxisSet replicas = replica_axes(layout);
  for (std::int64_t r = 1; r < replicas.size(); ++r) {
    if (placement_[replicas.offset_of(r)].rank.process != placement_[0].rank.process) return true;
  }
  const StoredTensor& stored = *order.reading.stored;
  for (std::size_t d = rows; d < shape.size(); ++d) {
    const Split& split = layout.splits()[d];
    if (split.axes.empty() || (d == rows && split.rule != SplitRule::kCyclic)) continue;
    if (stored.shape != shape || !follows_shards(Partition(mesh_, split, shape[d]), stored.grid[d]))
      return true;
  }
  return false;
}

void Relay::add(const Catalog& catalog, Order order) {
  const DTensor& out = order.out.tensors()[0];
  fingerprint_ = Hasher()
                     .add(fingerprint_)
                     .add_text(order.reading.stored->name)
                     .add(out.dtype())
                     .add(out.layout().portable_hash())
                     .value();
  const std::size_t dim = dimension_of_rows(out.shape());
  const std::int64_t row = bytes_in_row(order, dim);
  std::int64_t start = 0;
  for (const std::int64_t size : cut_into_bands(catalog, order, dim, std::ssize(readers_))) {
    if (rounds_.empty() || rounds_.back().size() == kMostLegs ||
        (loads_[next_] > 0 && loads_[next_] + size * row > kBatchBytes)) {
      rounds_.emplace_back();
      loads_.assign(readers_.size(), 0);
    }
    std::vector<Leg>& legs = rounds_.back();
    if (legs.empty() || start == 0 || next_ == 0)
      legs.push_back({orders_.size(), dim, start, next_});
    legs.back().sizes.push_back(size);
    loads_[next_] += size * row;
    if (placement_[readers_[next_]].rank.process == self_) own_bytes_ += size * row;
    start += size;
    next_ = (next_ + 1) % readers_.size();
  }
  orders_.push_back(std::move(order));
}

void Relay::begin_round(std::size_t round, Device& device, const Streams& streams,
                        std::vector<Order>& reads) {
  if (round >= rounds_.size()) return;
  for (const Leg& leg : rounds_[round]) {
    const auto& [reading, out] = orders_[leg.order];
    Dims shape = out.shape();
    const std::int64_t stop = std::reduce(leg.sizes.begin(), leg.sizes.end(), leg.start);
    std::vector<std::pair<std::int64_t, std::int64_t>> around(shape.size());
    around[leg.dim] = {leg.start, shape[leg.dim] - stop};
    const bool is_whole = stop - leg.start == shape[leg.dim];
    shape[leg.dim] = stop - leg.start;

    std::vector<Split> splits(shape.size());
    Split& split = splits[leg.dim] = {.axes = mesh_.dim_names(), .sizes = Dims(mesh_.size())};
    for (std::size_t b = 0; b < leg.sizes.size(); ++b)
      split.sizes[readers_[leg.first_reader + b]] = leg.sizes[b];
    const View& bands =
        bands_.emplace_back(device.empty(shape, out.dtype(), Layout(splits, mesh_), streams));
    reads.push_back({reading, is_whole ? bands : pad(bands, around)});
    std::vector<Index> indices(leg.dim + 1, Slice());
    indices.back() = Slice{leg.start, stop};
    targets_.push_back(is_whole ? out : slice(out, indices));
  }
}

void Relay::end_round(Device& device, const Streams& streams) {
  if (!bands_.empty()) device.relayout_into(bands_, targets_, {.streams = streams});
  bands_.clear();
  targets_.clear();
}

std::map<std::uint64_t, Relay> take_relays(const Session& session, const Catalog& catalog,
                                           std::vector<Order>& orders) {
  if (session.links() == nullptr) return {};
  std::unordered_map<Mesh, Relay> by_mesh;
  std::vector<Order> direct;
  for (Order& order : orders) {
    const Mesh& mesh = order.out.tensors()[0].layout().mesh();
    Relay& relay = by_mesh.try_emplace(mesh, session, mesh).first->second;
    relay.would_save_reads(order) ? relay.add(catalog, std::move(order))
                                  : direct.push_back(std::move(order));
  }
  orders = std::move(direct);
  std::map<std::uint64_t, Relay> relays;
  for (auto& entry : by_mesh) {
    Relay& relay = entry.second;
    if (relay.num_rounds() > 0) relays.emplace(relay.fingerprint(), std::move(relay));
  }
  return relays;
}

}  // namespace shardmesh::checkpoint
