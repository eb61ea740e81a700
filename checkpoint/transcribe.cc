#include "shardmesh/checkpoint/transcribe.h"

#include <numeric>

#include "shardmesh/checkpoint/progress.h"
#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/checkpoint/scales.h"
#include "shardmesh/checkpoint/writer.h"

namespace shardmesh::checkpoint {

std::vector<std::size_t> all_files(const Catalog& catalog) {
  std::vector<std::size_t> files(catalog.files.size());
  std::iota(files.begin(), files.end(), 0);
  return files;
}

void transcribe(std::string_view operation, std::string_view label, const Catalog& from,
                Catalog& to, const CheckpointOptions& options, const Substitute& substitute) {
  const std::vector<std::size_t> files = all_files(to);
  Progress progress(label, bytes_in_files(to, files), options);
  Reader reader(from, [&](std::int64_t /*bytes*/) { progress.advance(0); });
  const auto buffer = allocate_pageable(kStagedBytes);
  const StoredTensor* current = nullptr;
  const StoredTensor* source = nullptr;
  std::optional<ShardFinder> finder;
  std::shared_ptr<const Scales> scales;
  const auto fetch = [&](std::span<Window> batch, std::int64_t /*buffer_bytes*/) {
    for (Window& window : batch) {
      const StoredTensor& tensor = to.tensors[window.tensor];
      char* const place = buffer.get() + window.place;
      window.data = place;
      if (substitute && substitute(tensor.name, window.bytes, place)) continue;
      if (std::exchange(current, &tensor) != &tensor) {
        const Reading reading = reading_as(operation, from, tensor.name, tensor.dtype);
        scales = reading.scaling
                     ? std::make_shared<const Scales>(from, *reading.stored, *reading.scaling)
                     : nullptr;
        source = scales ? &scales->values() : reading.stored;
        finder.emplace(*source);
      }
      const Portion shard = Portion::dense(tensor.ranges(window.shard), tensor.dtype);
      std::vector<Read> reads = plan_reads(*source, *finder, shard);
      for (Read& read : reads) read.scales = scales;
      reader.add_window(reads, window.bytes, place);
    }
    reader.flush();
    return Arrival();
  };
  write_files(to, files, fetch, [&](std::int64_t bytes) { progress.advance(bytes); });
}

}  // namespace shardmesh::checkpoint
