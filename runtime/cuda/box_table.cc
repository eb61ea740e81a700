#include "shardmesh/runtime/cuda/box_table.h"

#include <algorithm>
#include <bit>
#include <map>

#include "shardmesh/runtime/cuda/box_draft.h"
#include "shardmesh/runtime/cuda/box_strips.h"
#include "shardmesh/runtime/cuda/box_weave.h"

namespace shardmesh::box {
namespace {

/// How far a job may reach along one dimension: keeps offsets and item numbers within 31 bits.
constexpr std::int64_t kMostJobBytes = std::int64_t{1} << 28;
/// Shorter rows are better moved with their neighbours: aligned ones fill too little of a line on
/// their own, and of the others too much is ragged edge.
constexpr std::int64_t kShortestAlignedRow = 128;
constexpr std::int64_t kShortestRaggedRow = 512;
/// Likewise for casts, in elements.
constexpr std::int64_t kShortestAlignedCast = 16;
constexpr std::int64_t kShortestRaggedCast = 128;
/// Shorter ragged rows that have no neighbours go element by element.
constexpr std::int64_t kShortestShiftedRow = 64;
constexpr std::int64_t kShortestConvertedRow = 32;  // In elements.
constexpr std::int64_t kShortestTransposedSide = 8;

/// The elements that lie end to end, from the operand's first.
std::int64_t run_length(const BoxOp& op, const Operand& operand) {
  std::size_t d = op.extent.size() - 1;
  std::int64_t length = op.extent[d];
  for (; d > 0 && operand.strides[d - 1] == operand.strides[d] * op.extent[d]; --d)
    length *= op.extent[d - 1];
  return length;
}

/// Whether neighbouring boxes are likelier to share lines in the destination than in the source.
bool shares_destination_lines(const BoxOp& op) {
  return op.sources.empty() || run_length(op, op.destinations[0]) < run_length(op, op.sources[0]);
}

/// Makes `count` elements of the last dimension one item.
void group_last_dim(BoxOp& op, std::int64_t count) {
  op.extent.back() /= count;
  op.for_each_operand([&](Operand& operand) { operand.strides.back() *= count; });
}

class Builder {
 public:
  Builder(std::span<void* const> bases, std::size_t num_ops) : bases_(bases) {
    table_.jobs.reserve(num_ops);
    table_.views.reserve(2 * num_ops);
    courses_.reserve(num_ops);
  }

  void add(BoxOp op) {
    op.sort_dims();
    if (op.extent.size() > kDims) return add_slices(op);
    if (try_halves(op)) return;
    if (op.sources.empty()) return add_fill(std::move(op));
    if (op.sources.size() == 1 && try_transposed(op)) return;
    if (op.sources.size() > 1) return add_compute(std::move(op));
    if (is_woven_ || has_long_rows(op)) return add_alone(std::move(op));
    short_rowed_.push_back(std::move(op));
  }

  Table finish() && {
    weave(short_rowed_, bases_, [&](Draft draft) { emit(std::move(draft)); });
    is_woven_ = true;
    for (BoxOp& op : short_rowed_) add_alone(std::move(op));
    cut_into_strips(courses_, table_);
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
    std::array<std::int64_t, kDims> reach{};
    op.for_each_operand([&](const Operand& operand) {
      for (std::size_t d = 0; d < op.extent.size(); ++d) {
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
    const bool by_destination = shares_destination_lines(op);
    group_last_dim(op, count);
    op.merge_dims();
    emit({std::move(op), Path::kUnits, unit,
          kThreads * kVectorsAtOnce * kVector / std::max<std::int64_t>(unit, 2), by_destination});
  }

  bool has_long_rows(BoxOp& op) const {
    if (!op.has_dense_rows()) return false;
    if (!op.is_plain_copy()) {
      const bool in_lanes = op.extent.back() % kCastLanes == 0 && aligned(op, kCastLanes, 0);
      return op.extent.size() == 1 ||
             op.extent.back() >= (in_lanes ? kShortestAlignedCast : kShortestRaggedCast);
    }
    const std::int64_t row = op.extent.back() * size_of(op.to);
    return op.extent.size() == 1 ||
           row >= (alignment(op, row) == kVector ? kShortestAlignedRow : kShortestRaggedRow);
  }

  /// The most elements that an aligned unit of the op can hold.
  std::int64_t unit_elements(BoxOp& op) const {
    if (!op.has_dense_rows()) return 1;
    const std::int64_t size = size_of(op.to);
    return std::max<std::int64_t>(alignment(op, op.extent.back() * size) / size, 1);
  }

  void add_shifted(BoxOp op) {
    const bool by_destination = shares_destination_lines(op);
    Draft draft = shifted_draft(std::move(op));
    draft.by_destination = by_destination;
    emit(std::move(draft));
  }

  void add_alone(BoxOp op) {
    if (!op.is_plain_copy()) return add_compute(std::move(op));
    const std::int64_t row = op.extent.back() * size_of(op.to);
    if (op.has_dense_rows() && row >= kShortestShiftedRow && alignment(op, row) < kVector) {
      return add_shifted(std::move(op));
    }
    const std::int64_t count = unit_elements(op);
    add_units(std::move(op), count);
  }

  void add_fill(BoxOp op) {
    const std::int64_t count = unit_elements(op);
    const std::int64_t most = kVector / size_of(op.to);
    if (op.has_dense_rows() && count < most && peel(op, most)) return;
    add_units(std::move(op), count);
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

  bool try_summed(BoxOp& op) {
    const auto summable = [](DType dtype) {
      return dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32;
    };
    const auto alike = [&](const Operand& other) { return other.strides == op.sources[0].strides; };
    const std::int64_t count = kVector / size_of(op.from);
    if (op.sources.size() < 2 || !summable(op.from) || !summable(op.to) ||
        (op.reduction != Reduction::kSum && op.reduction != Reduction::kAvg) ||
        !op.has_dense_rows() || op.extent.back() % count != 0 || !aligned(op, count, 0) ||
        !std::all_of(op.sources.begin(), op.sources.end(), alike)) {
      return false;
    }
    const bool by_destination = shares_destination_lines(op);
    group_last_dim(op, count);
    emit({std::move(op), Path::kSummed, count, kTileBytes / kVector, by_destination});
    return true;
  }

  void add_compute(BoxOp op) {
    if (try_summed(op)) return;
    const std::int64_t size = std::max(size_of(op.from), size_of(op.to));
    const bool dense = op.has_dense_rows() && !op.sources.empty();
    std::int64_t count = op.from == op.to ? kVector / size : kCastLanes;
    if (!dense || count * size > kVector) count = 1;
    if (count > 1 && peel(op, count)) return;
    if (op.extent.back() % count != 0 || !aligned(op, count, 0)) count = 1;
    if (dense && count == 1 && op.sources.size() == 1 && op.from != op.to &&
        op.extent.back() >= kShortestConvertedRow) {
      return add_shifted(std::move(op));
    }
    const bool by_destination = shares_destination_lines(op);
    group_last_dim(op, count);
    if (count == kCastLanes && op.sources.size() == 1 && op.from == DType::kFloat32 &&
        size_of(op.to) == 2) {
      return emit(
          {std::move(op), Path::kNarrowed, count, kThreads * kNarrowedAtOnce, by_destination});
    }
    const std::int64_t bytes = count * size;
    emit({std::move(op), Path::kCompute, count,
          kTileBytes / std::clamp(bytes, kVector / 2, kVector), by_destination});
  }

  /// For a source that is dense along another dimension than its destinations.
  bool try_transposed(BoxOp& op) {
    const std::int64_t size = size_of(op.to);
    const auto dense = [&](const Operand& operand) { return operand.strides.back() == size; };
    const Dims& strides = op.sources[0].strides;
    const auto dim =
        std::find(strides.begin(), strides.end() - 1, size_of(op.from)) - strides.begin();
    const auto last = std::ssize(strides) - 1;
    if (dim == last || size == kVector ||
        std::min(op.extent[dim], op.extent[last]) < kShortestTransposedSide ||
        !std::all_of(op.destinations.begin(), op.destinations.end(), dense) ||
        (op.from == op.to && alignment(op, size) < size)) {
      return false;
    }
    emit(transposed_draft(std::move(op), dim));
    return true;
  }

  /// Equal tensors have equal columns, which the table holds once.
  std::uint32_t find_columns(std::vector<Column> columns) {
    const auto [entry, added] =
        known_columns_.try_emplace(std::move(columns), table_.columns.size());
    if (added)
      table_.columns.insert(table_.columns.end(), entry->first.begin(), entry->first.end());
    return entry->second;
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
            .steps = {static_cast<std::uint32_t>(draft.steps[0]),
                      static_cast<std::uint32_t>(draft.steps[1])},
            .num_columns = static_cast<std::uint32_t>(draft.columns.size()),
            .fill = Identity::of(op.to, op.reduction, op.fill)};
    if (job.num_columns > 0) job.first_column = find_columns(std::move(draft.columns));
    for (std::size_t d = 0; d + 1 < kDims; ++d) {
      job.extents[d] = Divisor::of(d + 1 < rank ? op.extent[rank - 1 - d] : 1U << 31U);
    }
    const std::size_t first_view = table_.views.size();
    table_.jobs.push_back(job);
    op.for_each_operand([&](const Operand& operand) {
      View view{operand.address.offset, operand.address.base};
      for (std::size_t d = 0; d < rank; ++d) {
        view.strides[d] = static_cast<std::int32_t>(operand.strides[rank - 1 - d]);
      }
      const std::size_t index = table_.views.size() - first_view;
      if (!draft.images.empty()) view.image = draft.images[index];
      if (!draft.originals.empty()) view.original = draft.originals[index];
      table_.views.push_back(view);
    });
    table_.shared_bytes =
        std::max(table_.shared_bytes, static_cast<std::uint32_t>(draft.shared_bytes));

    // A tile of many operands runs for long, and the last such tiles would leave the GPU half idle.
    if (const std::int64_t operands = job.num_sources + job.num_destinations;
        operands > 4 && draft.tile_items > 1) {
      draft.tile_items =
          round_up(ceil_div(2 * draft.tile_items, operands), 2 * std::int64_t{kThreads});
    }
    const std::size_t anchor = first_view + (draft.by_destination ? job.num_sources : 0);
    courses_.push_back({static_cast<std::uint32_t>(first_view), static_cast<std::uint32_t>(anchor),
                        static_cast<std::uint32_t>(num_elements(op.extent)),
                        static_cast<std::uint32_t>(draft.tile_items)});
  }

  std::span<void* const> bases_;
  Table table_;
  std::vector<BoxOp> short_rowed_;
  bool is_woven_ = false;  // After that, short rows go alone too.
  std::map<std::vector<Column>, std::uint32_t> known_columns_;
  std::vector<Course> courses_;  // By job.
};

}  // namespace

Divisor Divisor::of(std::uint32_t value) {
  const auto shift = static_cast<std::uint32_t>(std::bit_width(value - 1));
  const std::uint64_t excess = (std::uint64_t{1} << shift) - value;
  return {value, static_cast<std::uint32_t>((excess << 32U) / value + 1), shift};
}

Table make_table(std::vector<BoxOp> ops, std::span<void* const> bases) {
  Builder builder(bases, ops.size());
  for (BoxOp& op : ops) builder.add(std::move(op));
  return std::move(builder).finish();
}

}  // namespace shardmesh::box
