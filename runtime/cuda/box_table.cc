#include "shardmesh/runtime/cuda/box_table.h"

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>

namespace shardmesh::box {
namespace {

constexpr std::int64_t kVector = 16;
/// How far a job may reach along one dimension: keeps offsets and item numbers within 31 bits.
constexpr std::int64_t kMostJobBytes = std::int64_t{1} << 28;
constexpr std::int64_t kTileBytes = std::int64_t{16} << 10;
/// Narrower rows fill too little of a memory sector or line on their own.
constexpr std::int64_t kWidestWovenRow = 64;
/// In shorter rows, too many items are partial.
constexpr std::int64_t kShortestShiftedRow = 64;
constexpr std::int64_t kShortestTransposedSide = 16;

/// An op whose extents and strides count items.
struct Draft {
  BoxOp op;
  Path path;
  std::int64_t unit;
  std::int64_t tile_items;
  std::array<std::int64_t, 2> lengths = {0, 0};
};

bool is_dense(const BoxOp& op, const Operand& operand) {
  for (std::size_t d = 1; d < op.extent.size(); ++d) {
    if (operand.strides[d - 1] != operand.strides[d] * op.extent[d]) return false;
  }
  return true;
}

/// Whether neighbouring boxes are likelier to share lines in the destination than in the source.
bool shares_destination_lines(const BoxOp& op) {
  return op.sources.empty() || (is_dense(op, op.sources[0]) && !is_dense(op, op.destinations[0]));
}

/// Makes `count` elements of the last dimension one item.
void group_last_dim(BoxOp& op, std::int64_t count) {
  op.extent.back() /= count;
  op.for_each_operand([&](Operand& operand) { operand.strides.back() *= count; });
}

class Builder {
 public:
  explicit Builder(std::span<void* const> bases) : bases_(bases) {}

  void add(BoxOp op) {
    op.sort_dims();
    if (op.extent.size() > kDims) return add_slices(op);
    if (try_halves(op)) return;
    by_destination_ = shares_destination_lines(op);
    if (!op.is_plain_copy() && !op.sources.empty()) return add_compute(std::move(op));
    if (op.has_dense_rows()) return add_rows(std::move(op));
    if (!try_transposed(op)) add_units(std::move(op), 1);
  }

  Table finish() && {
    weave();
    const auto by_address = [](const auto& a, const auto& b) { return a.first < b.first; };
    if (!std::is_sorted(tiles_.begin(), tiles_.end(), by_address)) {
      std::stable_sort(tiles_.begin(), tiles_.end(), by_address);
    }
    table_.tiles.reserve(tiles_.size());
    for (const auto& tile : tiles_) table_.tiles.push_back(tile.second);
    return std::move(table_);
  }

 private:
  void add_part(BoxOp op, std::size_t dim, Range range) {
    if (range.empty()) return;
    op.narrow(dim, range);
    add(std::move(op));
  }

  void add_slices(const BoxOp& op) {
    const auto dim = std::min_element(op.extent.begin(), op.extent.end() - 1) - op.extent.begin();
    for (std::int64_t i = 0; i < op.extent[dim]; ++i) add_part(op, dim, {i, i + 1});
  }

  /// For an op that reaches too far along some dimension.
  bool try_halves(BoxOp& op) {
    Dims reach(op.extent.size());
    op.for_each_operand([&](const Operand& operand) {
      for (std::size_t d = 0; d < reach.size(); ++d) {
        reach[d] = std::max(reach[d], std::abs(operand.strides[d]) * (op.extent[d] - 1));
      }
    });
    const auto dim = std::max_element(reach.begin(), reach.end()) - reach.begin();
    if (reach[dim] <= kMostJobBytes) return false;
    const auto half = static_cast<std::int64_t>(
        std::bit_floor(static_cast<std::uint64_t>(op.extent[dim] - 1)));  // Keeps alignment.
    add_part(op, dim, {0, half});
    add_part(op, dim, {half, op.extent[dim]});
    return true;
  }

  std::uint64_t address(const Operand& operand) const {
    return reinterpret_cast<std::uintptr_t>(bases_[operand.address.base]) + operand.address.offset;
  }

  /// Has a bit set wherever the start of any of the operand's rows has one, among the low bits.
  std::uint64_t row_bits(const Operand& operand, std::int64_t skipped_bytes = 0) const {
    std::uint64_t bits = address(operand) + skipped_bytes;
    for (std::size_t d = 0; d + 1 < operand.strides.size(); ++d) bits |= operand.strides[d];
    return bits;
  }

  /// The largest power of two, up to 16, that divides `bytes` and the start of every row.
  std::int64_t alignment(BoxOp& op, std::int64_t bytes) const {
    auto bits = static_cast<std::uint64_t>(kVector | bytes);
    op.for_each_operand([&](const Operand& operand) { bits |= row_bits(operand); });
    return std::int64_t{1} << std::countr_zero(bits);
  }

  /// Items of `count` elements. A complex number may be aligned only to its parts, which just the
  /// compute path allows.
  void add_units(BoxOp op, std::int64_t count) {
    const std::int64_t size = size_of(op.to);
    if (alignment(op, size) < size) return add_compute(std::move(op));
    const std::int64_t unit = count * size;
    group_last_dim(op, count);
    op.merge_dims();
    emit({std::move(op), Path::kUnits, unit, kTileBytes / std::max<std::int64_t>(unit, 2)});
  }

  void add_rows(BoxOp op) {
    const std::int64_t size = size_of(op.to);
    const std::int64_t row = op.extent.back() * size;
    const std::int64_t unit = alignment(op, row);
    const bool copies = op.is_plain_copy();
    if (copies && unit < kVector && row >= kShortestShiftedRow) return add_shifted(op, unit);
    if (copies && unit == kVector && row <= kWidestWovenRow && op.destinations.size() == 1 &&
        op.extent.size() > 1 && op.extent.size() < kDims) {
      group_last_dim(op, kVector / size);
      narrow_.push_back(std::move(op));
      return;
    }
    if (!copies && unit < kVector && peel(op, kVector / size)) return;
    add_units(std::move(op), std::max<std::int64_t>(unit / size, 1));
  }

  /// Adds an op as a ragged head, a body whose items of `count` elements are aligned, and a tail,
  /// if there is such a body and it is not the whole.
  bool peel(const BoxOp& op, std::int64_t count) {
    const std::int64_t length = op.extent.back();
    const auto first = static_cast<std::int64_t>(address(op.destinations[0]) / size_of(op.to));
    const std::int64_t head = (count - first % count) % count;
    const std::int64_t end = head + (length - head) / count * count;
    if (end - head < 8 * count || end - head == length || !aligned(op, count, head)) return false;
    for (const Range part : {Range{0, head}, Range{head, end}, Range{end, length}}) {
      add_part(op, op.extent.size() - 1, part);
    }
    return true;
  }

  /// Whether items of `count` elements, from element `skipped` of each row on, are aligned.
  bool aligned(const BoxOp& op, std::int64_t count, std::int64_t skipped) const {
    const auto all = [&](const std::vector<Operand>& operands, std::int64_t size) {
      return std::all_of(operands.begin(), operands.end(), [&](const Operand& operand) {
        return row_bits(operand, skipped * size) % std::min(count * size, kVector) == 0;
      });
    };
    return all(op.sources, size_of(op.from)) && all(op.destinations, size_of(op.to));
  }

  void add_compute(BoxOp op) {
    std::int64_t count = op.from == op.to ? kVector / size_of(op.from) : kCastLanes;
    if (!op.has_dense_rows() || op.sources.empty()) count = 1;
    if (count > 1 && peel(op, count)) return;
    if (op.extent.back() % count != 0 || !aligned(op, count, 0)) count = 1;
    group_last_dim(op, count);
    const std::int64_t bytes = count * std::max(size_of(op.from), size_of(op.to));
    emit({std::move(op), Path::kCompute, count,
          kTileBytes / std::clamp(bytes, kVector / 2, kVector)});
  }

  /// One job serves the destinations whose rows are misaligned alike.
  void add_shifted(const BoxOp& op, std::int64_t unit) {
    const std::int64_t row = op.extent.back() * size_of(op.to);
    std::vector<Operand> left = op.destinations;
    while (!left.empty()) {
      const Operand first = left.back();
      const auto alike = std::partition(left.begin(), left.end(), [&](const Operand& other) {
        std::uint64_t differences = address(other) - address(first);
        for (std::size_t d = 0; d < op.extent.size(); ++d) {
          differences |= other.strides[d] == first.strides[d] ? 0U : 1U;
        }
        return differences % kVector != 0;
      });
      BoxOp job{op.extent, op.sources, {alike, left.end()}, op.from, op.to};
      left.erase(alike, left.end());
      const bool starts_aligned = row_bits(first) % kVector == 0;
      job.extent.back() = ceil_div(row + (starts_aligned ? 0 : kVector - unit), kVector);
      job.for_each_operand([](Operand& operand) { operand.strides.back() = kVector; });
      emit({std::move(job), Path::kShifted, unit, kTileBytes / kVector, {row, 0}});
    }
  }

  /// For a copy whose source is dense along another dimension than its destination.
  bool try_transposed(BoxOp& op) {
    const std::int64_t size = size_of(op.to);
    if (!op.is_plain_copy() || size == kVector || op.destinations[0].strides.back() != size) {
      return false;
    }
    const Dims& strides = op.sources[0].strides;
    const auto dim = std::find(strides.begin(), strides.end() - 1, size) - strides.begin();
    const auto last = std::ssize(strides) - 1;
    if (dim == last || std::min(op.extent[dim], op.extent[last]) < kShortestTransposedSide ||
        alignment(op, size) < size) {
      return false;
    }
    std::swap(op.extent[dim], op.extent[last - 1]);
    op.for_each_operand([&](Operand& o) { std::swap(o.strides[dim], o.strides[last - 1]); });
    const std::array lengths = {op.extent[last], op.extent[last - 1]};
    const std::int64_t side = square_side(size);
    for (const auto d : {last - 1, last}) {
      op.extent[d] = ceil_div(op.extent[d], side);
      op.for_each_operand([&](Operand& operand) { operand.strides[d] *= side; });
    }
    emit({std::move(op), Path::kTransposed, size, 1, lengths});
    return true;
  }

  static const Operand& shared_side(const BoxOp& op) {
    return shares_destination_lines(op) ? op.destinations[0] : op.sources[0];
  }

  /// Joins the narrow boxes that lie side by side.
  void weave() {
    const auto form = [](const BoxOp& op) {
      return std::tie(shared_side(op).address.base, op.extent, op.sources[0].strides,
                      op.destinations[0].strides);
    };
    std::sort(narrow_.begin(), narrow_.end(), [&](const BoxOp& a, const BoxOp& b) {
      if (form(a) != form(b)) return form(a) < form(b);
      return shared_side(a).address.offset < shared_side(b).address.offset;
    });
    for (std::size_t next = 0; next < narrow_.size();) {
      const BoxOp& first = narrow_[next++];
      BoxOp job = first;
      by_destination_ = shares_destination_lines(first);
      std::int64_t end = shared_side(first).address.offset;
      for (; next < narrow_.size() && job.sources.size() < kMostStrands; ++next) {
        const BoxOp& op = narrow_[next];
        end += first.extent.back() * kVector;
        if (form(op) != form(first) || shared_side(op).address.offset != end) break;
        job.sources.push_back(op.sources[0]);
        job.destinations.push_back(op.destinations[0]);
      }
      const std::int64_t strands = std::ssize(job.sources);
      if (strands > 1) {
        job.extent.insert(job.extent.end() - 1, strands);
        job.for_each_operand([](Operand& o) { o.strides.insert(o.strides.end() - 1, 0); });
      }
      emit({std::move(job), strands > 1 ? Path::kWoven : Path::kUnits, kVector,
            kTileBytes / kVector});
    }
  }

  void emit(Draft draft) {
    BoxOp& op = draft.op;
    const std::size_t rank = op.extent.size();
    Job job{.path = draft.path,
            .unit = static_cast<std::uint8_t>(draft.unit),
            .rank = static_cast<std::uint8_t>(rank),
            .from = op.from,
            .to = op.to,
            .reduction = op.reduction,
            .num_sources = static_cast<std::uint32_t>(op.sources.size()),
            .num_destinations = static_cast<std::uint32_t>(op.destinations.size()),
            .lengths = {static_cast<std::uint32_t>(draft.lengths[0]),
                        static_cast<std::uint32_t>(draft.lengths[1])},
            .fill = Identity::of(op.to, op.reduction)};
    for (std::size_t d = 0; d + 1 < rank; ++d) {
      job.extents[d] = Divisor::of(static_cast<std::uint32_t>(op.extent[rank - 1 - d]));
    }
    Tile tile{static_cast<std::uint32_t>(table_.jobs.size()),
              static_cast<std::uint32_t>(table_.views.size())};
    table_.jobs.push_back(job);
    op.for_each_operand([&](const Operand& operand) {
      View view{operand.address.offset, operand.address.base, {}};
      for (std::size_t d = 0; d < rank; ++d) {
        view.strides[d] = static_cast<std::int32_t>(operand.strides[rank - 1 - d]);
      }
      table_.views.push_back(view);
    });
    table_.only_vectors = table_.only_vectors && draft.unit == kVector &&
                          (draft.path == Path::kUnits || draft.path == Path::kWoven);

    const Operand& anchor = by_destination_ ? op.destinations[0] : op.sources[0];
    const std::int64_t items = num_elements(op.extent);
    for (std::int64_t first = 0; first < items; first += draft.tile_items) {
      tile.first_item = static_cast<std::uint32_t>(first);
      tile.num_items = static_cast<std::uint32_t>(std::min(draft.tile_items, items - first));
      std::int64_t offset = anchor.address.offset;
      for (std::int64_t d = std::ssize(op.extent) - 1, rest = first; rest > 0; --d) {
        offset += rest % op.extent[d] * anchor.strides[d];
        rest /= op.extent[d];
      }
      tiles_.push_back({{anchor.address.base, offset}, tile});
    }
  }

  std::span<void* const> bases_;
  bool by_destination_ = false;  // Which operand orders the tiles of the op being added.
  Table table_;
  std::vector<BoxOp> narrow_;
  std::vector<std::pair<std::pair<std::int32_t, std::int64_t>, Tile>> tiles_;
};

}  // namespace

Divisor Divisor::of(std::uint32_t value) {
  const auto shift = static_cast<std::uint32_t>(std::bit_width(value - 1));
  const std::uint64_t excess = (std::uint64_t{1} << shift) - value;
  return {value, static_cast<std::uint32_t>((excess << 32U) / value + 1), shift};
}

Table make_table(std::vector<BoxOp> ops, std::span<void* const> bases) {
  Builder builder(bases);
  for (BoxOp& op : ops) builder.add(std::move(op));
  return std::move(builder).finish();
}

}  // namespace shardmesh::box
