// Each thread takes a tile of a task at a time, and works on a float32 copy of it.

#include <algorithm>
#include <atomic>
#include <cstring>

#include "shardmesh/quantize/kernel.h"
#include "shardmesh/quantize/rect.h"
#include "shardmesh/runtime/cpu/clones.h"
#include "shardmesh/runtime/cpu/thread_pool.h"

namespace shardmesh::quantize {
namespace {

constexpr std::int64_t kTileElements = 1 << 15;

/// Calls `visit(i, address)` for a row's elements, in a loop that is vectorised if they are dense.
template <class T, class Visit>
[[gnu::always_inline]] inline void along(std::byte* first, std::int64_t step, std::int64_t count,
                                         Visit visit) {
  if (step == sizeof(T)) {
    for (std::int64_t i = 0; i < count; ++i) visit(i, reinterpret_cast<T*>(first) + i);
  } else {
    for (std::int64_t i = 0; i < count; ++i) visit(i, reinterpret_cast<T*>(first + i * step));
  }
}

SHARDMESH_CLONES [[gnu::flatten]] void read_row(const Task& task, std::int64_t row, Range columns,
                                                float* __restrict to) {
  visit_float(task.dtype, [&]<class T>(T) {
    along<T>(task.values.at(row, columns.start), task.values.across, columns.size(),
             [to](std::int64_t i, const T* from) { to[i] = static_cast<float>(widen(*from)); });
  });
  if (!task.rule.from_bfloat16) return;
  for (std::int64_t i = 0; i < columns.size(); ++i) to[i] = BFloat16::from(to[i]).widen();
}

SHARDMESH_CLONES [[gnu::flatten]] void write_row(const Task& task, std::int64_t row, Range columns,
                                                 const float* __restrict from) {
  visit_float(task.dtype, [&]<class T>(T) {
    along<T>(task.values.at(row, columns.start), task.values.across, columns.size(),
             [from](std::int64_t i, T* to) { *to = narrow<T>(from[i]); });
  });
}

SHARDMESH_CLONES Magnitude largest_of(const float* values, std::int64_t count, Magnitude largest) {
  for (std::int64_t i = 0; i < count; ++i) largest = std::max(largest, magnitude_of(values[i]));
  return largest;
}

SHARDMESH_CLONES [[gnu::flatten]] void scale_run(Rule rule, float* values, std::int64_t count,
                                                 float factor) {
  for (std::int64_t i = 0; i < count; ++i) values[i] = scaled(rule, values[i], factor);
}

SHARDMESH_CLONES [[gnu::flatten]] void write_codes(bool packed, const float* __restrict values,
                                                   std::int64_t bytes, std::byte* to,
                                                   std::int64_t step) {
  if (packed) {
    along<std::uint8_t>(to, step, bytes, [values](std::int64_t i, std::uint8_t* code) {
      *code = static_cast<std::uint8_t>(to_e2m1(values[2 * i]) | to_e2m1(values[2 * i + 1]) << 4U);
    });
  } else {
    along<std::uint8_t>(to, step, bytes, [values](std::int64_t i, std::uint8_t* code) {
      *code = to_e4m3(values[i]);
    });
  }
}

SHARDMESH_CLONES [[gnu::flatten]] void read_codes(bool packed, std::byte* from, std::int64_t step,
                                                  std::int64_t bytes, float* __restrict to) {
  if (packed) {
    along<std::uint8_t>(from, step, bytes, [to](std::int64_t i, const std::uint8_t* code) {
      to[2 * i] = from_e2m1(*code);
      to[2 * i + 1] = from_e2m1(*code >> 4U);
    });
  } else {
    along<Float8E4M3FN>(from, step, bytes,
                        [to](std::int64_t i, const Float8E4M3FN* code) { to[i] = code->widen(); });
  }
}

/// One tile of one task.
class Tile {
 public:
  Tile(const Task& task, const Port* ports, const Rect& rect)
      : task_(task),
        codes_(ports, task.num_code_ports),
        scales_(ports + task.num_code_ports, task.num_scale_ports),
        rect_(rect),
        blocks_{
            {task.block_row(rect.rows.start), task.block_row(rect.rows.stop - 1) + 1},
            {task.block_column(rect.columns.start), task.block_column(rect.columns.stop - 1) + 1}} {
  }

  void run() {
    if (!has_values(task_.work)) {
      for_each_block([&](std::int64_t row, std::int64_t column, std::size_t) {
        work_on_table(task_, scales_.data(), row, column);
      });
      return;
    }
    thread_local std::vector<float> values;
    values.resize(std::max<std::size_t>(values.size(), rect_.area() + 2));
    values_ = values.data();
    if (task_.work == Work::kDecode) return decode();
    for (std::int64_t row = rect_.rows.start; row < rect_.rows.stop; ++row)
      read_row(task_, row, rect_.columns, at(row));
    task_.work == Work::kMeasure ? add_to_table() : encode();
  }

 private:
  float* at(std::int64_t row) const {
    return values_ + (row - rect_.rows.start) * rect_.columns.size();
  }

  /// Calls `visit(row, column, number)` for each block.
  template <class Visit>
  void for_each_block(Visit visit) const {
    std::size_t number = 0;
    for (std::int64_t row = blocks_.rows.start; row < blocks_.rows.stop; ++row) {
      for (std::int64_t column = blocks_.columns.start; column < blocks_.columns.stop; ++column)
        visit(row, column, number++);
    }
  }

  /// Calls `visit(first, count, block's column)` for what each block has of the row at `values`.
  template <class Visit>
  void for_each_run(float* values, Visit visit) const {
    std::int64_t start = rect_.columns.start;
    for (std::int64_t block = blocks_.columns.start; block < blocks_.columns.stop; ++block) {
      const std::int64_t stop =
          std::min((block + 1) * task_.block_columns - task_.columns_before, rect_.columns.stop);
      visit(values + (start - rect_.columns.start), stop - start, block);
      start = stop;
    }
  }

  /// Likewise for every row, and with the block's number.
  template <class Visit>
  void for_all_runs(Visit visit) const {
    for (std::int64_t row = rect_.rows.start; row < rect_.rows.stop; ++row) {
      const std::int64_t base =
          (task_.block_row(row) - blocks_.rows.start) * blocks_.columns.size() -
          blocks_.columns.start;
      for_each_run(at(row), [&](float* run, std::int64_t count, std::int64_t block) {
        visit(run, count, base + block);
      });
    }
  }

  std::vector<Magnitude> measure() const {
    std::vector<Magnitude> largest(blocks_.area());
    for_all_runs([&](const float* run, std::int64_t count, std::int64_t block) {
      largest[block] = largest_of(run, count, largest[block]);
    });
    return largest;
  }

  void add_to_table() const {
    const std::vector<Magnitude> largest = measure();
    for_each_block([&](std::int64_t row, std::int64_t column, std::size_t number) {
      const std::atomic_ref entry(task_.measured(row, column));
      Magnitude seen = entry.load();
      while (seen < largest[number] && !entry.compare_exchange_weak(seen, largest[number])) {
      }
    });
  }

  void encode() const {
    const bool measures = task_.work == Work::kEncode;
    const std::vector<Magnitude> largest = measures ? measure() : std::vector<Magnitude>();
    const float global = task_.global_scale();
    std::vector<float> factors(blocks_.area());
    for_each_block([&](std::int64_t row, std::int64_t column, std::size_t number) {
      const BlockScale found =
          scale_of(task_.rule, measures ? largest[number] : task_.measured(row, column), global);
      factors[number] = found.factor;
      for (const Port& port : scales_) {
        if (port.has(row, column))
          store_scale(task_.rule.scale_dtype, port.at(row, column), found.scale);
      }
    });
    for_all_runs([&](float* run, std::int64_t count, std::int64_t block) {
      scale_run(task_.rule, run, count, factors[block]);
    });
    const int packing = task_.rule.packed ? 2 : 1;
    for (const Port& port : codes_) {
      const Rect part =
          rect_ & Rect{{port.top, port.bottom}, {port.left * packing, port.right * packing}};
      if (part.empty()) continue;
      for (std::int64_t row = part.rows.start; row < part.rows.stop; ++row) {
        write_codes(task_.rule.packed, at(row) + (part.columns.start - rect_.columns.start),
                    part.columns.size() / packing, port.at(row, part.columns.start / packing),
                    port.across);
      }
    }
  }

  void decode() const {
    const int packing = task_.rule.packed ? 2 : 1;
    // Counted from the start of the task's first byte.
    const std::int64_t start = rect_.columns.start + task_.columns_before % packing;
    const std::int64_t bytes = ceil_div(start + rect_.columns.size(), packing) - start / packing;
    float* const values = values_ + start % packing;
    const float global = task_.global_scale();
    for (std::int64_t row = rect_.rows.start; row < rect_.rows.stop; ++row) {
      read_codes(task_.rule.packed, codes_[0].at(row, start / packing), codes_[0].across, bytes,
                 values_);
      const std::int64_t block_row = task_.block_row(row);
      for_each_run(values, [&](float* run, std::int64_t count, std::int64_t block) {
        const float scale =
            global * load_float(task_.rule.scale_dtype, scales_[0].at(block_row, block));
        for (std::int64_t i = 0; i < count; ++i) run[i] *= scale;
      });
      write_row(task_, row, rect_.columns, values);
    }
  }

  const Task& task_;
  std::span<const Port> codes_;
  std::span<const Port> scales_;
  Rect rect_;
  Rect blocks_;
  float* values_ = nullptr;
};

class CpuKernel final : public Kernel {
 public:
  explicit CpuKernel(Tasks tasks) : all_(std::move(tasks)) {
    for (const Task& task : all_.tasks) {
      const BlockShape tile = tile_of(task);
      ends_.push_back((ends_.empty() ? 0 : ends_.back()) +
                      ceil_div(task.rows, tile[0]) * ceil_div(task.columns, tile[1]));
    }
  }

  int run(const QueuePtr& /*queue*/) const override {
    parallel_for(ends_.back(), [&](std::size_t number) {
      const auto index = static_cast<std::int64_t>(number);
      const auto end = std::ranges::upper_bound(ends_, index);
      const Task& task = all_.tasks[end - ends_.begin()];
      const std::int64_t within = index - (end == ends_.begin() ? 0 : end[-1]);
      const auto [rows, columns] = tile_of(task);
      const std::int64_t top = within / ceil_div(task.columns, columns) * rows;
      const std::int64_t left = within % ceil_div(task.columns, columns) * columns;
      const Rect rect{{top, std::min(top + rows, task.rows)},
                      {left, std::min(left + columns, task.columns)}};
      Tile(task, all_.ports.data() + task.first_port, rect).run();
    });
    return 1;
  }

 private:
  using BlockShape = std::array<std::int64_t, 2>;

  /// As wide as may be, and of whole blocks where the task measures them.
  static BlockShape tile_of(const Task& task) {
    const bool whole = task.work == Work::kEncode;
    const std::int64_t rows = whole ? task.block_rows : 1;
    const std::int64_t unit = whole ? task.block_columns : 1;
    const std::int64_t columns =
        std::min(std::max<std::int64_t>(kTileElements / rows / unit, 1) * unit, task.columns);
    return {std::max<std::int64_t>(kTileElements / rows / columns, 1) * rows, columns};
  }

  Tasks all_;
  Dims ends_;  // The number of tiles up to the end of each task.
};

}  // namespace

std::unique_ptr<Kernel> cpu_kernel(Tasks tasks) {
  return std::make_unique<CpuKernel>(std::move(tasks));
}

}  // namespace shardmesh::quantize
