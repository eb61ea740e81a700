#include "shardmesh/checkpoint/reader.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <set>
#include <tuple>
#include <utility>

#include "shardmesh/checkpoint/checksum.h"
#include "shardmesh/checkpoint/dcp/archive.h"
#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/scales.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/plan/lattice.h"

namespace shardmesh::checkpoint {
namespace {

/// Bounds the memory of the plan.
constexpr std::size_t kMostPending = 1 << 15;
/// Reading through a shorter gap costs less than another system call.
constexpr std::int64_t kShortestGap = 4096;

[[noreturn]] void fail_for(const StoredTensor& tensor, std::string_view cause) {
  fail<CheckpointError>("tensor {}: {}", quote(tensor.name), cause);
}

/// A copy counts a packed value as a byte of its source. This gives the real bytes.
Range in_bytes(Range range, const StoredTensor& tensor) {
  return {range.start / tensor.packing, ceil_div(range.stop, tensor.packing)};
}

/// The runs of source bytes that the copies need, in order.
std::vector<Range> needed_runs(const std::vector<std::vector<BoxOp>>& parts) {
  std::vector<Range> rows;
  for (const std::vector<BoxOp>& copies : parts) {
    for (const BoxOp& copy : copies) {
      const Range all = reach(copy, CopyEnd::kSource);
      const std::int64_t pitch = copy.sources[0].strides[0];
      const std::int64_t length = all.size() - (copy.extent[0] - 1) * pitch;
      if (pitch - length < kShortestGap) {
        rows.push_back(all);
        continue;
      }
      for (std::int64_t at = all.start; at < all.stop; at += pitch)
        rows.push_back({at, at + length});
    }
  }
  std::sort(rows.begin(), rows.end(), [](Range a, Range b) { return a.start < b.start; });
  std::vector<Range> runs;
  for (const Range row : rows) {
    if (runs.empty() || row.start - runs.back().stop >= kShortestGap) runs.push_back(row);
    runs.back().stop = std::max(runs.back().stop, row.stop);
  }
  return runs;
}

/// Widens what the copies need of a chunk of codes that starts at element `first` of the read's
/// shard. Returns the values, which the copies then read instead.
const char* dequantise(const Read& read, std::int64_t first, const char* codes,
                       std::vector<std::vector<BoxOp>>& parts) {
  constexpr std::int64_t kWide = sizeof(float);
  thread_local std::vector<float> values(2 * kChunkBytes);
  const ShardRanges ranges = read.tensor->ranges(read.shard);
  for (const Range run : needed_runs(parts)) {
    read.scales->widen(ranges, {first + run.start, first + run.stop},
                       codes + run.start / read.tensor->packing, &values[run.start]);
  }
  for (std::vector<BoxOp>& copies : parts) {
    for (BoxOp& copy : copies) {
      copy.from = DType::kFloat32;
      copy.sources[0].address.offset *= kWide;
      for (std::int64_t& stride : copy.sources[0].strides) stride *= kWide;
    }
  }
  return reinterpret_cast<const char*>(values.data());
}

dcp::Elements locate(const File& file, const StoredTensor& tensor, std::size_t s) {
  const StoredShard& shard = tensor.shards[s];
  if (shard.archive_bytes == 0) return {{shard.offset, shard.offset + tensor.shard_bytes(s)}};
  Dims shape = tensor.shard_shape(s);
  if (tensor.packing > 1) shape.back() /= tensor.packing;
  try {
    return dcp::find_elements([&](Range bytes) { return file.read(bytes); },
                              {shard.offset, shard.offset + shard.archive_bytes}, tensor.dtype,
                              shape);
  } catch (const InvalidArgument& error) {
    fail<CheckpointError>("cannot use {}: {}", quote_path(file.path()), error.what());
  }
}

/// All of a shard whose elements are stored in another order, row-major.
std::shared_ptr<char> straighten(const File& file, const StoredTensor& tensor, std::size_t s,
                                 const dcp::Elements& elements) {
  const auto stored = allocate_pageable(elements.bytes.size());
  file.read(elements.bytes, stored.get());
  ShardRanges ranges = tensor.ranges(s);
  for (Range& range : ranges.back()) range = in_bytes(range, tensor);
  auto dense = allocate_pageable(tensor.shard_bytes(s));
  copy_on_host(copies_between({ranges, tensor.dtype, elements.strides},
                              Portion::dense(ranges, tensor.dtype)),
               stored.get(), dense.get());
  return dense;
}

/// The first tensor whose bytes a file of `size` lacks, or else `fallback`.
const StoredTensor& first_cut(const Catalog& catalog, std::size_t file, std::int64_t size,
                              const StoredTensor& fallback) {
  const StoredTensor* found = &fallback;
  std::int64_t lowest = INT64_MAX;
  for (const StoredTensor& tensor : catalog.tensors) {
    for (std::size_t s = 0; s < tensor.shards.size(); ++s) {
      const StoredShard& shard = tensor.shards[s];
      if (shard.file == file && shard.offset < lowest &&
          shard.offset + tensor.shard_bytes(s) > size) {
        found = &tensor;
        lowest = shard.offset;
      }
    }
  }
  return *found;
}

/// Where a chunk may be read to with no copy, if it is wanted once, as it is. `parts` are by read.
char* place_of_whole_chunk(std::span<const Read> reads, std::span<const std::vector<BoxOp>> parts,
                           std::int64_t bytes) {
  const auto is_wanted = [](const std::vector<BoxOp>& some) { return !some.empty(); };
  if (std::ranges::count_if(parts, is_wanted) != 1) return nullptr;
  const auto found = std::ranges::find_if(parts, is_wanted);
  const Read& read = reads[found - parts.begin()];
  const BoxOp& copy = found->front();
  const bool is_whole = is_one_run(*found) && copy.extent[0] * size_of(copy.to) == bytes;
  return read.is_staged && !read.scales && is_whole ? read.to + copy.destinations[0].address.offset
                                                    : nullptr;
}

}  // namespace

std::vector<Read> plan_reads(const StoredTensor& tensor, const ShardFinder& finder,
                             const Portion& portion) {
  std::vector<Read> reads;
  for (const std::size_t shard : finder.find(portion.ranges)) {
    for (BoxOp& copy :
         copies_between(Portion::dense(tensor.ranges(shard), tensor.dtype), portion)) {
      reads.push_back({&tensor, shard, std::move(copy)});
    }
  }
  return reads;
}

std::vector<Read> plan_reads(const StoredTensor& tensor, const ShardFinder& finder,
                             const Region& region, DType dtype) {
  std::set<std::size_t> shards;
  for (const Lattice& indices : unravel(region.with_itself(), tensor.shape, tensor.shape)) {
    ShardRanges hull;
    for (std::size_t d = 0; d < tensor.shape.size(); ++d) hull.push_back({indices.reach(d)});
    for (const std::size_t shard : finder.find(hull)) shards.insert(shard);
  }
  std::vector<Read> reads;
  for (const std::size_t shard : shards) {
    Regions met;
    for (const Region& stored : regions_of(tensor.ranges(shard), tensor.shape))
      compose(region.reversed(), stored, met);
    Regions in_order;
    for (Region& part : met) append_ascending(std::move(part), in_order);
    for (const Region& part : in_order)
      reads.push_back({&tensor, shard, copy_of(part.reversed(), tensor.dtype, dtype)});
  }
  return reads;
}

void read_dense(const Catalog& catalog, const StoredTensor& tensor, const ShardRanges& ranges,
                DType dtype, void* to) {
  Reader reader(catalog, [](std::int64_t /*bytes*/) {});
  for (Read& read : plan_reads(tensor, ShardFinder(tensor), Portion::dense(ranges, dtype))) {
    read.to = static_cast<char*>(to);
    reader.add(std::move(read));
  }
  reader.flush();
}

void Reader::add(Read read) {
  pending_.push_back(std::move(read));
  if (pending_.size() >= kMostPending) flush();
}

void Reader::add_window(std::span<const Read> reads, Range window, char* to) {
  for (const Read& read : reads) {
    std::vector<BoxOp> parts;
    append_window(read.copy, CopyEnd::kDestination, window, parts);
    for (BoxOp& part : parts)
      add({read.tensor, read.shard, std::move(part), to, read.scales, /*is_staged=*/true});
  }
}

void Reader::flush() {
  std::vector<Read> reads = std::exchange(pending_, {});
  const auto place = [](const Read& read) {
    const StoredShard& shard = read.tensor->shards[read.shard];
    return std::tuple(shard.file, shard.offset, &shard);
  };
  std::sort(reads.begin(), reads.end(),
            [&](const Read& a, const Read& b) { return place(a) < place(b); });
  // Few reads take smaller tasks, so that every thread has some.
  std::int64_t total = 0;
  for (const Read& read : reads) total += num_elements(read.copy.extent) * size_of(read.copy.from);
  const std::int64_t share = total / 8 / num_cpu_threads();
  const std::int64_t step = std::clamp(share / kChunkBytes * kChunkBytes, kChunkBytes, kTaskBytes);
  std::vector<Task> tasks;
  for (auto first = reads.begin(), last = first; first != reads.end(); first = last) {
    Range wanted = reach(first->copy, CopyEnd::kSource);
    for (; last != reads.end() && place(*last) == place(*first); ++last) {
      const Range more = reach(last->copy, CopyEnd::kSource);
      wanted = {std::min(wanted.start, more.start), std::max(wanted.stop, more.stop)};
    }
    wanted = in_bytes(wanted, *first->tensor);
    const std::int64_t start = wanted.start / kChunkBytes * kChunkBytes;
    for (std::int64_t at = start; at < wanted.stop; at += step) {
      tasks.push_back({first->tensor,
                       first->shard,
                       {at, std::min(at + step, wanted.stop)},
                       {first, last},
                       at == start});
    }
  }
  run(tasks);
}

std::vector<std::string> Reader::verify() {
  std::vector<std::vector<Task>> by_file(catalog_.files.size());
  const auto add_tasks = [&](const StoredTensor& tensor) {
    for (std::size_t s = 0; s < tensor.shards.size(); ++s) {
      const std::int64_t bytes = tensor.shard_bytes(s);
      // Even an empty shard has a task, so that its file's header is checked.
      for (std::int64_t at = 0; at < std::max<std::int64_t>(bytes, 1); at += kTaskBytes) {
        by_file[tensor.shards[s].file].push_back(
            {&tensor, s, {at, std::min(at + kTaskBytes, bytes)}});
      }
    }
  };
  std::ranges::for_each(catalog_.tensors, add_tasks);
  if (catalog_.values_file) add_tasks(*catalog_.values_file);
  std::vector<std::string> faults;
  for (std::vector<Task>& tasks : by_file) {
    std::sort(tasks.begin(), tasks.end(), [](const Task& a, const Task& b) {
      return a.tensor->shards[a.shard].offset + a.bytes.start <
             b.tensor->shards[b.shard].offset + b.bytes.start;
    });
    try {
      run(tasks);
    } catch (const CheckpointError& error) {
      faults.emplace_back(error.what());
    }
  }
  return faults;
}

void Reader::run(std::span<const Task> tasks) {
  while (!tasks.empty()) {
    if (files_.size() == kOpenFiles) files_.clear();
    std::size_t count = 0;
    for (std::int64_t bytes = 0; count < tasks.size() && bytes < kBatchBytes; ++count) {
      const Task& task = tasks[count];
      const std::size_t file = task.tensor->shards[task.shard].file;
      if (!files_.contains(file) && files_.size() == kOpenFiles) break;
      if (!files_.contains(file)) open(file, *task.tensor);
      bytes += task.bytes.size();
    }
    std::atomic<std::int64_t> done{0};
    run_tasks(count, [&](std::size_t t) {
      try {
        done += run(tasks[t]);
      } catch (const CheckpointError& error) {
        fail_for(*tasks[t].tensor, error.what());
      }
    });
    check_unchanged();
    advance_(done);
    tasks = tasks.subspan(count);
  }
}

std::int64_t Reader::run(const Task& task) const {
  thread_local const auto storage = allocate_pageable(kChunkBytes);
  const StoredShard& shard = task.tensor->shards[task.shard];
  const std::int64_t shard_bytes = task.tensor->shard_bytes(task.shard);
  const File& file = files_.at(shard.file);
  std::int64_t done = task.reads.empty() ? task.bytes.size() : 0;
  std::vector<std::vector<BoxOp>> parts(task.reads.size());
  const dcp::Elements elements = locate(file, *task.tensor, task.shard);
  // Any part of such a shard is spread over all of it, so one task does the work of all.
  if (!elements.strides.empty() && !task.is_first) return 0;
  const std::shared_ptr<char> dense =
      elements.strides.empty() ? nullptr : straighten(file, *task.tensor, task.shard, elements);
  const std::int64_t stop = dense ? shard_bytes : task.bytes.stop;
  for (std::int64_t at = task.bytes.start; at < stop; at += kChunkBytes) {
    const Range chunk{at, std::min(at + kChunkBytes, shard_bytes)};
    const Range units{chunk.start * task.tensor->packing, chunk.stop * task.tensor->packing};
    bool wanted = task.reads.empty();
    for (std::size_t r = 0; r < parts.size(); ++r) {
      append_window(task.reads[r].copy, CopyEnd::kSource, units, parts[r]);
      wanted |= !parts[r].empty();
    }
    if (!wanted) continue;

    char* const staged = place_of_whole_chunk(task.reads, parts, chunk.size());
    char* const buffer = staged != nullptr ? staged : storage.get();
    const std::int64_t start = elements.bytes.start + chunk.start;
    if (dense) {
      std::copy_n(dense.get() + chunk.start, chunk.size(), buffer);
    } else if (catalog_.has_checksums()) {
      file.read({start, start + chunk.size()}, buffer);
      if (crc32c({buffer, buffer + chunk.size()}) != shard.checksums[at / kChunkBytes]) {
        fail<CheckpointError>("{} is damaged: bytes {} to {} do not match their checksum",
                              quote_path(file.path()), start, start + chunk.size());
      }
    } else {
      for (const Range needed : needed_runs(parts)) {
        const Range run = in_bytes(needed, *task.tensor);
        file.read({start + run.start, start + run.stop}, buffer + run.start);
      }
    }
    const bool scaled = !task.reads.empty() && task.reads[0].scales;
    const char* source = scaled ? dequantise(task.reads[0], units.start, buffer, parts) : buffer;
    for (std::size_t r = 0; r < parts.size(); ++r) {
      for (const BoxOp& part : parts[r]) done += num_elements(part.extent) * size_of(part.to);
      std::vector<BoxOp> copies = std::exchange(parts[r], {});
      if (!copies.empty() && staged == nullptr)
        copy_on_host(std::move(copies), source, task.reads[r].to);
    }
  }
  return done;
}

void Reader::open(std::size_t number, const StoredTensor& tensor) {
  const StoredFile& listed = catalog_.files[number];
  const StoredTensor* blamed = &tensor;
  try {
    File file = File::open(catalog_.path_of(number));
    if (const std::int64_t size = file.size(); size != listed.bytes) {
      blamed = &first_cut(catalog_, number, size, tensor);
      fail<CheckpointError>("{} is {}: it has {} bytes in place of {}", quote_path(file.path()),
                            size < listed.bytes ? "truncated" : "damaged", size, listed.bytes);
    }
    if (catalog_.has_checksums() &&
        crc32c(file.read({0, listed.header_bytes})) != listed.header_checksum) {
      fail<CheckpointError>("{} is damaged: its header does not match its checksum",
                            quote_path(file.path()));
    }
    files_.emplace(number, std::move(file));
  } catch (const CheckpointError& error) {
    fail_for(*blamed, error.what());
  }
}

// With no checksums, nothing else would show a load that mixes two versions of a file.
void Reader::check_unchanged() const {
  if (catalog_.has_checksums()) return;
  for (const auto& [number, file] : files_) {
    if (file.stamp() != catalog_.files[number].stamp) {
      fail<CheckpointError>("{} changed while it was being read; try again",
                            quote_path(file.path()));
    }
  }
}

}  // namespace shardmesh::checkpoint
