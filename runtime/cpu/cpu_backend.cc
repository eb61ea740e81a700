#include "shardmesh/runtime/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "shardmesh/runtime/cpu/rows.h"
#include "shardmesh/runtime/cpu/thread_pool.h"

namespace shardmesh {
namespace {

/// The most that one thread takes at a time.
constexpr std::int64_t kChunkBytes = std::int64_t{256} << 10;
/// Below this, waking other threads costs more than it saves.
constexpr std::int64_t kParallelBytes = std::int64_t{1} << 20;
/// Above this, the result would not stay in the cache anyway.
constexpr std::int64_t kBypassCacheBytes = std::int64_t{16} << 20;

constexpr std::int64_t kHugePage = std::int64_t{2} << 20;

/// Turns rows of 2, 4, 8 or 16 bytes into single elements, which saves a call for each.
void fold_short_rows(BoxOp& op) {
  if (!op.is_plain_copy() || op.extent.size() < 2 || !op.has_dense_rows()) return;
  for (const DType wider : {DType::kUInt16, DType::kUInt32, DType::kUInt64, DType::kComplex128}) {
    if (op.extent.back() * size_of(op.to) != size_of(wider)) continue;
    op.from = op.to = wider;
    op.extent.back() = 1;
    op.merge_dims();
    return;
  }
}

/// Where a row is a few scattered elements, the dimension before it makes better rows.
void lengthen_scattered_rows(BoxOp& op) {
  constexpr std::int64_t kFew = 8;
  const auto swap_last = [](Dims& dims) { std::swap(dims.end()[-1], dims.end()[-2]); };
  if (op.extent.size() < 2 || op.extent.back() >= kFew || op.extent.end()[-2] <= kFew ||
      std::abs(op.destinations[0].strides.back()) == size_of(op.to)) {
    return;
  }
  swap_last(op.extent);
  op.for_each_operand([&](Operand& operand) { swap_last(operand.strides); });
}

bool differ_only_in_addresses(const BoxOp& a, const BoxOp& b) {
  const auto same_strides = [](const auto& x, const auto& y) {
    return std::ranges::equal(x, y, {}, &Operand::strides, &Operand::strides);
  };
  return a.extent == b.extent && same_strides(a.sources, b.sources) &&
         same_strides(a.destinations, b.destinations) && a.from == b.from && a.to == b.to &&
         a.reduction == b.reduction && a.fill == b.fill;
}

/// A model makes millions of ops, in long series of one form. So it keeps each form once, and of
/// each op only the addresses.
class CpuProgram final : public Program {
 public:
  CpuProgram(std::vector<BoxOp> ops, std::int64_t whole_bytes) {
    std::size_t operands = 0;
    for (const BoxOp& op : ops) {
      bytes_ += num_elements(op.extent) * size_of(op.to) * std::ssize(op.destinations);
      operands += op.sources.size() + op.destinations.size();
    }
    bypass_cache_ = std::max(bytes_, whole_bytes) >= kBypassCacheBytes;
    addresses_.reserve(operands);
    chunks_.reserve(ops.size());
    std::size_t first_patch = 0;
    bool starts_series = true;
    for (auto op = ops.begin(); op != ops.end(); ++op) {
      const std::size_t first_address = addresses_.size();
      op->for_each_operand([&](const Operand& operand) { addresses_.push_back(operand.address); });
      const bool ends_series = op + 1 == ops.end() || !differ_only_in_addresses(*op, op[1]);
      if (std::exchange(starts_series, ends_series)) {
        first_patch = patches_.size();
        add_form(std::move(*op));
      }
      for (std::size_t p = first_patch; p < patches_.size(); ++p)
        chunks_.push_back({p, first_address});
    }
    group_chunks();
  }

  void run(std::span<void* const> bases, const QueuePtr& /*queue*/,
           const std::uint32_t* /*guard*/) const override {
    if (bytes_ < kParallelBytes) return run_chunks(0, chunks_.size(), bases);
    parallel_for(turns_.size() - 1,
                 [&](std::size_t i) { run_chunks(turns_[i], turns_[i + 1], bases); });
  }

  std::int64_t host_bytes() const override {
    constexpr std::size_t kFormBytes = 384;  // With its lists.
    return static_cast<std::int64_t>(forms_.size() * kFormBytes + patches_.size() * sizeof(Patch) +
                                     chunks_.size() * sizeof(Chunk) +
                                     addresses_.size() * sizeof(Address));
  }

 private:
  /// Part of a form.
  struct Patch {
    std::size_t form;
    RowFunction function;
    Range rows;  // Row-major over all dimensions but the last.
    Range columns;
  };
  /// Part of an op.
  struct Chunk {
    std::size_t patch;
    std::size_t first_address;
  };

  void add_form(BoxOp given) {
    BoxOp& op = forms_.emplace_back(std::move(given));
    op.sort_dims();
    fold_short_rows(op);
    lengthen_scattered_rows(op);
    const RowFunction function = choose_row_function(op, bypass_cache_);
    const std::int64_t length = op.extent.back();
    const std::int64_t rows = num_elements(op.extent) / length;
    const std::int64_t elements = kChunkBytes / size_of(op.to);
    // Where a row gathers from many lines, short rows let the next ones find those in the cache.
    constexpr std::int64_t kGatherWidth = 64;
    const bool gathers =
        rows > 1 && !op.sources.empty() && std::abs(op.sources[0].strides.back()) >= kGatherWidth;
    const std::int64_t width = std::min(length, gathers ? kGatherWidth : elements);
    const std::int64_t height = elements / width;
    for (std::int64_t row = 0; row < rows; row += height) {
      for (std::int64_t column = 0; column < length; column += width) {
        patches_.push_back({forms_.size() - 1,
                            function,
                            {row, std::min(row + height, rows)},
                            {column, std::min(column + width, length)}});
      }
    }
  }

  /// Threads contend for each turn that they take, so small chunks share one.
  void group_chunks() {
    constexpr std::int64_t kTurnBytes = kChunkBytes / 4;
    std::int64_t bytes = kTurnBytes;
    for (std::size_t c = 0; c < chunks_.size(); ++c) {
      if (bytes >= kTurnBytes) {
        turns_.push_back(c);
        bytes = 0;
      }
      const Patch& patch = patches_[chunks_[c].patch];
      bytes += patch.rows.size() * patch.columns.size() * size_of(forms_[patch.form].to);
    }
    turns_.push_back(chunks_.size());
  }

  void run_chunks(std::size_t first, std::size_t end, std::span<void* const> bases) const {
    thread_local std::vector<char*> storage;
    std::vector<char*>& pointers = storage;
    for (std::size_t c = first; c < end; ++c) run_chunk(chunks_[c], bases, pointers);
    if (bypass_cache_) finish_rows();
  }

  void run_chunk(const Chunk& chunk, std::span<void* const> bases,
                 std::vector<char*>& pointers) const {
    const Patch& patch = patches_[chunk.patch];
    const BoxOp& op = forms_[patch.form];
    const std::size_t last = op.extent.size() - 1;
    std::array<std::int64_t, 64> index;  // Each dimension at least doubles the elements.
    index[last] = patch.columns.start;
    for (std::int64_t d = std::ssize(op.extent) - 2, rest = patch.rows.start; d >= 0; --d) {
      index[d] = rest < op.extent[d] ? rest : rest % op.extent[d];
      rest = rest < op.extent[d] ? 0 : rest / op.extent[d];
    }
    pointers.clear();
    const Address* address = &addresses_[chunk.first_address];
    for (const auto* operands : {&op.sources, &op.destinations}) {
      for (const Operand& operand : *operands) {
        std::int64_t offset = address->offset;
        for (std::size_t d = 0; d <= last; ++d) offset += index[d] * operand.strides[d];
        pointers.push_back(static_cast<char*>(bases[address++->base]) + offset);
      }
    }
    const auto advance = [&](std::size_t dim, std::int64_t steps) {
      index[dim] += steps;
      char** pointer = pointers.data();
      for (const Operand& o : op.sources) *pointer++ += steps * o.strides[dim];
      for (const Operand& o : op.destinations) *pointer++ += steps * o.strides[dim];
    };
    const Row row{op, pointers.data(), pointers.data() + op.sources.size(), patch.columns.size()};
    for (std::int64_t left = patch.rows.size();;) {
      patch.function(row);
      if (--left == 0) break;
      std::size_t d = last - 1;
      for (; index[d] + 1 == op.extent[d]; --d) advance(d, -index[d]);
      advance(d, 1);
    }
  }

  std::vector<BoxOp> forms_;  // Their addresses are not used.
  std::vector<Patch> patches_;
  std::vector<Address> addresses_;
  std::vector<Chunk> chunks_;
  std::vector<std::size_t> turns_;  // The first chunk of each, and then the end.
  std::int64_t bytes_ = 0;
  bool bypass_cache_ = false;
};

struct Reached final : Marker {
  bool reached() override { return true; }
};

class CpuBackend final : public Backend {
 public:
  void* allocate(std::int64_t bytes) override {
    constexpr std::int64_t kAlignment = 256;
    const bool huge = bytes >= 2 * kHugePage;
    void* block = nullptr;
    if (posix_memalign(&block, huge ? kHugePage : kAlignment, bytes) != 0) return nullptr;
    prefer_huge_pages(block, bytes);
    return block;
  }

  void free(void* block) noexcept override { std::free(block); }

  QueuePtr queue(Stream /*stream*/) override { return nullptr; }
  QueuePtr side_queue(const QueuePtr& /*main*/) override { return nullptr; }
  std::vector<std::unique_ptr<Marker>> own_work() override { return {}; }
  std::unique_ptr<Marker> all_work() override { return std::make_unique<Reached>(); }

  std::unique_ptr<Program> compile(std::vector<BoxOp> ops, std::span<void* const> /*bases*/,
                                   Pointers /*pointers*/) override {
    return compile_part(std::move(ops), 0);
  }

  void copy(void* to, const void* from, std::int64_t bytes, const QueuePtr& /*queue*/) override {
    std::memcpy(to, from, bytes);
  }
};

}  // namespace

void prefer_huge_pages(void* block, std::int64_t bytes) {
  if (bytes < 2 * kHugePage) return;
  const std::int64_t address = reinterpret_cast<std::intptr_t>(block);
  const std::int64_t skipped = round_up(address, kHugePage) - address;
  madvise(static_cast<char*>(block) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

std::unique_ptr<Program> compile_part(std::vector<BoxOp> ops, std::int64_t whole_bytes) {
  return std::make_unique<CpuProgram>(std::move(ops), whole_bytes);
}

Backend& cpu_backend() {
  static auto* const instance = new CpuBackend;  // Tensors may outlive static destructors.
  return *instance;
}

}  // namespace shardmesh
