#include "shardmesh/plan/crossing.h"

#include <algorithm>
#include <span>
#include <tuple>

#include "shardmesh/plan/schedule.h"

namespace shardmesh {
namespace {

/// What passes over the bus as one dense box. In each op, that box has kScratchBase, and dimension
/// 0 counts its rows.
struct Cargo {
  BoxOp on_host;
  std::vector<BoxOp> on_gpu;
};

void reverse(BoxOp& op) {
  op.sources.swap(op.destinations);
  std::swap(op.from, op.to);
}

class TripCutter {
 public:
  TripCutter(Bound bound, std::int64_t berth_bytes)
      : up_(bound == Bound::kForGpu), berth_bytes_(berth_bytes) {}

  void add(std::vector<BoxOp> ops) {
    for (BoxOp& op : ops) {
      // The host's order decides, since the GPU is the better at turning a box.
      if (up_) reverse(op);
      op.sort_dims();
      if (up_) reverse(op);
    }
    std::ranges::stable_sort(ops, {}, [&](const BoxOp& op) {
      return std::pair(rows_of(op), host_end(op)[0].address.offset);
    });
    for (std::span rest(ops); !rest.empty();) {
      const auto [count, width] = side_by_side(rest);
      const std::span some = rest.first(count);
      const Cargo cargo = count > 1 ? joined(some, width) : alone(some[0]);
      row_bytes(cargo) <= berth_bytes_ ? load(cargo) : add_row_by_row(some);
      rest = rest.subspan(count);
    }
  }

  std::vector<Trip> take() { return std::move(trips_); }

 private:
  /// The operands at the host's end of the way, or nearer to it.
  template <class Op>
  auto host_end(Op& op) const -> decltype((op.sources)) {
    return up_ ? op.sources : op.destinations;
  }
  template <class Op>
  auto gpu_end(Op& op) const -> decltype((op.sources)) {
    return up_ ? op.destinations : op.sources;
  }
  DType host_dtype(const BoxOp& op) const { return up_ ? op.from : op.to; }
  static DType wire_of(const BoxOp& op) {
    return op.sources.size() > 1 || size_of(op.to) < size_of(op.from) ? op.to : op.from;
  }
  std::int64_t row_bytes(const Cargo& cargo) const { return gpu_end(cargo.on_host)[0].strides[0]; }

  /// Equal for ops whose rows could interleave on the host.
  std::tuple<std::int32_t, std::int64_t, std::int64_t, DType> rows_of(const BoxOp& op) const {
    const Operand& host = host_end(op)[0];
    return {host.address.base, op.extent[0], host.strides[0], wire_of(op)};
  }

  /// How many of the first ops leave no gap between their rows on the host, and the bytes of their
  /// joint row.
  std::pair<std::size_t, std::int64_t> side_by_side(std::span<const BoxOp> ops) const {
    const std::int64_t size = size_of(host_dtype(ops[0]));
    const std::int64_t start = host_end(ops[0])[0].address.offset;
    std::int64_t stop = start;
    std::int64_t filled = 0;
    std::pair<std::size_t, std::int64_t> best = {1, 0};
    for (std::size_t i = 0; i < ops.size() && rows_of(ops[i]) == rows_of(ops[0]); ++i) {
      const BoxOp& op = ops[i];
      const Operand& host = host_end(op)[0];
      const auto is_odd = [&](std::int64_t bytes) { return bytes < 0 || bytes % size != 0; };
      if (host_end(op).size() > 1 || host.address.offset > stop ||
          is_odd(host.address.offset - start) || std::ranges::any_of(host.strides, is_odd)) {
        break;
      }
      std::int64_t end = host.address.offset + size;
      for (std::size_t d = 1; d < op.extent.size(); ++d)
        end += (op.extent[d] - 1) * host.strides[d];
      stop = std::max(stop, end);
      if (stop - start > host.strides[0]) break;
      filled += num_elements(op.extent) / op.extent[0] * size;
      if (filled == stop - start) best = {i + 1, filled};
    }
    return best;
  }

  /// Has `op` end at, or start from, `wire`.
  static BoxOp into(BoxOp op, const Operand& wire) {
    op.to = wire_of(op);
    op.destinations = {wire};
    return op;
  }
  static BoxOp out_of(BoxOp op, const Operand& wire) {
    op.from = wire_of(op);
    op.sources = {wire};
    return op;
  }

  Cargo alone(const BoxOp& op) const {
    const Operand wire = dense_operand({kScratchBase, 0}, op.extent, wire_of(op));
    return up_ ? Cargo{into(op, wire), {out_of(op, wire)}}
               : Cargo{out_of(op, wire), {into(op, wire)}};
  }

  Cargo joined(std::span<const BoxOp> ops, std::int64_t width) const {
    const DType dtype = host_dtype(ops[0]);
    const DType wire = wire_of(ops[0]);
    const auto on_wire = [&](std::int64_t bytes) { return bytes / size_of(dtype) * size_of(wire); };
    const Operand& first = host_end(ops[0])[0];
    const Dims extent = {ops[0].extent[0], width / size_of(dtype)};
    Cargo cargo{{.extent = extent, .from = up_ ? dtype : wire, .to = up_ ? wire : dtype}};
    host_end(cargo.on_host) = {{first.address, {first.strides[0], size_of(dtype)}}};
    gpu_end(cargo.on_host) = {dense_operand({kScratchBase, 0}, extent, wire)};
    for (const BoxOp& op : ops) {
      Operand part = host_end(op)[0];
      part.address = {kScratchBase, on_wire(part.address.offset - first.address.offset)};
      part.strides[0] = width;
      for (std::int64_t& stride : part.strides) stride = on_wire(stride);
      cargo.on_gpu.push_back(up_ ? out_of(op, part) : into(op, part));
    }
    return cargo;
  }

  void add_row_by_row(std::span<const BoxOp> ops) {
    for (std::int64_t row = 0; row < ops[0].extent[0]; ++row) {
      std::vector<BoxOp> parts(ops.begin(), ops.end());
      for (BoxOp& part : parts) part.narrow(0, {row, row + 1});
      add(std::move(parts));
    }
  }

  void load(const Cargo& cargo) {
    const std::int64_t row = row_bytes(cargo);
    const std::int64_t rows = cargo.on_host.extent[0];
    for (std::int64_t done = 0; done < rows;) {
      const std::int64_t least =
          std::min((rows - done) * row, std::max(row, std::min(kOwnMessageBytes, berth_bytes_)));
      if (trips_.empty() || berth_bytes_ - trips_.back().bytes < least) trips_.emplace_back();
      const std::int64_t count = std::min(rows - done, (berth_bytes_ - trips_.back().bytes) / row);
      load_rows(cargo, {done, done + count}, trips_.back());
      done += count;
    }
  }

  void load_rows(const Cargo& cargo, Range rows, Trip& trip) const {
    const std::int64_t row = row_bytes(cargo);
    const Address berth{kScratchBase, trip.bytes};
    Trip::Run run{berth, berth, rows.size() * row, trip.bytes};
    trip.bytes += round_up(run.bytes, kStagingAlignment);
    // Small boxes share a copy, which is worth packing them for.
    const bool is_large = cargo.on_host.extent[0] * row >= kOwnMessageBytes;
    // Returns where the run lies at that end.
    const auto add_ops = [&](std::span<const BoxOp> ops, bool packs, std::vector<BoxOp>& out) {
      for (BoxOp op : ops) {
        op.narrow(0, rows);
        (packs ? op.destinations : op.sources)[0].address.offset += run.place - rows.start * row;
        const Operand& own = (packs ? op.sources : op.destinations)[0];
        if (ops.size() == 1 && is_large && op.is_plain_copy() && op.destinations.size() == 1) {
          const Range all{0, num_elements(op.extent)};
          if (const auto at = contiguous_part(op.extent, own.address, own.strides, op.to, all))
            return *at;
        }
        out.push_back(std::move(op));
      }
      return berth;
    };
    run.host = add_ops({&cargo.on_host, 1}, up_, trip.on_host);
    run.gpu = add_ops(cargo.on_gpu, !up_, trip.on_gpu);

    const auto is_berthed = [](const Trip::Run& r) {
      return r.host.base == kScratchBase && r.gpu.base == kScratchBase;
    };
    if (trip.runs.empty() || !is_berthed(run) || !is_berthed(trip.runs.back()))
      return trip.runs.push_back(run);
    trip.runs.back().bytes = run.place + run.bytes - trip.runs.back().place;
  }

  bool up_;
  std::int64_t berth_bytes_;
  std::vector<Trip> trips_;
};

}  // namespace

std::vector<Trip> cut_into_trips(std::vector<BoxOp> ops, Bound bound, std::int64_t berth_bytes) {
  TripCutter cutter(bound, berth_bytes);
  cutter.add(std::move(ops));
  return cutter.take();
}

}  // namespace shardmesh
