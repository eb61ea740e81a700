#include "shardmesh/runtime/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "shardmesh/runtime/cpu/rows.h"
#include "shardmesh/runtime/cpu/thread_pool.h"

namespace shardmesh {
namespace {

/// What one thread takes at a time.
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

class CpuProgram final : public Program {
 public:
  CpuProgram(std::vector<BoxOp> ops, std::int64_t whole_bytes) : ops_(std::move(ops)) {
    for (BoxOp& op : ops_) {
      op.sort_dims();
      fold_short_rows(op);
      lengthen_scattered_rows(op);
      bytes_ += num_elements(op.extent) * size_of(op.to) * std::ssize(op.destinations);
    }
    bypass_cache_ = std::max(bytes_, whole_bytes) >= kBypassCacheBytes;
    for (const BoxOp& op : ops_) add_chunks(op);
  }

  void run(std::span<void* const> bases, const QueuePtr& /*queue*/,
           const std::uint32_t* /*guard*/) const override {
    if (bytes_ < kParallelBytes) {
      for (const Chunk& chunk : chunks_) run_chunk(chunk, bases);
    } else {
      parallel_for(chunks_.size(), [&](std::size_t i) { run_chunk(chunks_[i], bases); });
    }
  }

 private:
  struct Chunk {
    const BoxOp* op;
    RowFunction function;
    Range rows;  // Row-major over all dimensions but the last.
    Range columns;
  };

  void add_chunks(const BoxOp& op) {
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
        chunks_.push_back({&op,
                           function,
                           {row, std::min(row + height, rows)},
                           {column, std::min(column + width, length)}});
      }
    }
  }

  void run_chunk(const Chunk& chunk, std::span<void* const> bases) const {
    const BoxOp& op = *chunk.op;
    const std::size_t last = op.extent.size() - 1;
    std::array<std::int64_t, 64> index;  // Each dimension at least doubles the elements.
    index[last] = chunk.columns.start;
    for (std::int64_t d = std::ssize(op.extent) - 2, rest = chunk.rows.start; d >= 0; --d) {
      index[d] = rest % op.extent[d];
      rest /= op.extent[d];
    }
    thread_local std::vector<char*> storage;
    std::vector<char*>& pointers = storage;
    pointers.clear();
    for (const auto* operands : {&op.sources, &op.destinations}) {
      for (const Operand& operand : *operands) {
        std::int64_t offset = operand.address.offset;
        for (std::size_t d = 0; d <= last; ++d) offset += index[d] * operand.strides[d];
        pointers.push_back(static_cast<char*>(bases[operand.address.base]) + offset);
      }
    }
    const auto advance = [&](std::size_t dim, std::int64_t steps) {
      index[dim] += steps;
      char** pointer = pointers.data();
      for (const Operand& o : op.sources) *pointer++ += steps * o.strides[dim];
      for (const Operand& o : op.destinations) *pointer++ += steps * o.strides[dim];
    };
    const Row row{op, pointers.data(), pointers.data() + op.sources.size(), chunk.columns.size()};
    for (std::int64_t left = chunk.rows.size();;) {
      chunk.function(row);
      if (--left == 0) break;
      std::size_t d = last - 1;
      for (; index[d] + 1 == op.extent[d]; --d) advance(d, -index[d]);
      advance(d, 1);
    }
    if (bypass_cache_) finish_rows();
  }

  std::vector<BoxOp> ops_;
  std::vector<Chunk> chunks_;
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
