#include "shardmesh/checkpoint/writer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "shardmesh/checkpoint/checksum.h"
#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/file.h"
#include "shardmesh/checkpoint/folder.h"
#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

/// A tensor's shards in the files that are being written.
struct Share {
  std::size_t tensor;
  std::vector<std::size_t> shards;
};

/// For each group of files that will be open together, its shares in the order of their data.
std::vector<std::vector<Share>> shares_by_group(const Catalog& catalog,
                                                const std::vector<std::size_t>& files) {
  std::vector<std::optional<std::size_t>> group_of(catalog.files.size());
  for (std::size_t i = 0; i < files.size(); ++i) group_of[files[i]] = i / kOpenFiles;
  std::vector<std::vector<Share>> groups(ceil_div(std::ssize(files), kOpenFiles));
  // The format allows no padding, so wider elements go first, and all are aligned.
  for (const std::int64_t width : {16, 8, 4, 2, 1}) {
    for (std::size_t t = 0; t < catalog.tensors.size(); ++t) {
      const StoredTensor& tensor = catalog.tensors[t];
      if (size_of(tensor.dtype) != width) continue;
      for (std::size_t s = 0; s < tensor.shards.size(); ++s) {
        const std::optional<std::size_t> group = group_of[tensor.shards[s].file];
        if (!group) continue;
        std::vector<Share>& shares = groups[*group];
        if (shares.empty() || shares.back().tensor != t) shares.push_back({t, {}});
        shares.back().shards.push_back(s);
      }
    }
  }
  return groups;
}

/// Writes files that are open together.
class GroupWriter {
 public:
  GroupWriter(Catalog& catalog, const Fetch& fetch, const Advance& advance)
      : catalog_(catalog), fetch_(fetch), advance_(advance) {}

  /// Adds the paths that it makes to `created`.
  void write(std::span<const std::size_t> files, const std::vector<Share>& shares,
             std::vector<std::string>& created) {
    std::map<std::size_t, Header> headers = lay_out(shares);
    std::vector<std::string> starts;
    for (const std::size_t number : files) {
      const File& file =
          files_.emplace(number, File::create(catalog_.path_of(number))).first->second;
      created.push_back(file.path());
      starts.push_back(start_of(headers[number], catalog_.files[number]));
    }
    // To reserve a file in memory is to find all its pages.
    run_tasks(files.size(),
              [&](std::size_t i) { files_.at(files[i]).reserve(catalog_.files[files[i]].bytes); });
    for (std::size_t i = 0; i < files.size(); ++i) files_.at(files[i]).write(0, starts[i]);
    for (const Share& share : shares) write_share(share);
    flush();
    write_fetched();
    run_tasks(files.size(), [&](std::size_t i) { files_.at(files[i]).sync(); });
  }

 private:
  /// Leaves the shards' offsets counted from the start of the data.
  std::map<std::size_t, Header> lay_out(const std::vector<Share>& shares) {
    std::map<std::size_t, Header> headers;
    for (const Share& share : shares) {
      StoredTensor& tensor = catalog_.tensors[share.tensor];
      for (const std::size_t s : share.shards) {
        StoredShard& shard = tensor.shards[s];
        std::vector<Header::Entry>& entries = headers[shard.file].entries;
        const std::int64_t bytes = tensor.shard_bytes(s);
        shard.offset = entries.empty() ? 0 : entries.back().bytes.stop;
        if (catalog_.has_checksums()) shard.checksums.resize(ceil_div(bytes, kChunkBytes));
        entries.push_back({tensor.name,
                           tensor.dtype,
                           tensor.shard_shape(s),
                           {shard.offset, shard.offset + bytes}});
      }
    }
    return headers;
  }

  std::string start_of(Header& header, StoredFile& listed) const {
    header.holds_shards = catalog_.format == Format::kShardmesh;
    header.metadata = catalog_.metadata;
    std::string start = write_header(header);
    listed.header_bytes = std::ssize(start);
    listed.header_checksum = crc32c(start);
    listed.bytes =
        listed.header_bytes + (header.entries.empty() ? 0 : header.entries.back().bytes.stop);
    return start;
  }

  // The shards advance together: threads then write to different files, and column shards that
  // come from the same rows of another checkpoint share its reads.
  void write_share(const Share& share) {
    StoredTensor& tensor = catalog_.tensors[share.tensor];
    Dims sizes;
    for (const std::size_t s : share.shards) {
      tensor.shards[s].offset += catalog_.files[tensor.shards[s].file].header_bytes;
      sizes.push_back(tensor.shard_bytes(s));
    }
    constexpr std::int64_t kWindowBytes = std::int64_t{1} << 20;
    const std::int64_t step = std::clamp(
        kStagedBytes / std::ssize(sizes) / kChunkBytes * kChunkBytes, kChunkBytes, kWindowBytes);
    const std::int64_t longest = *std::max_element(sizes.begin(), sizes.end());
    for (std::int64_t at = 0; at < longest; at += step) {
      for (std::size_t i = 0; i < sizes.size(); ++i) {
        if (at < sizes[i]) add(share.tensor, share.shards[i], {at, std::min(at + step, sizes[i])});
      }
    }
  }

  void add(std::size_t tensor, std::size_t shard, Range bytes) {
    const std::int64_t room = round_up(bytes.size(), kWindowAlignment);
    if (batch_bytes_ + room > kStagedBytes) flush();
    batch_.push_back({tensor, shard, bytes, batch_bytes_});
    batch_bytes_ += room;
  }

  void flush() {
    if (batch_.empty()) return;
    Arrival arrival = fetch_(batch_, std::exchange(batch_bytes_, 0));
    write_fetched();
    fetched_.swap(batch_);
    arrival_ = std::move(arrival);
    if (!arrival_) return write_fetched();
    if (!series_) series_.emplace();
  }

  void write_fetched() {
    if (fetched_.empty()) return;
    if (arrival_) arrival_();
    run_tasks(fetched_.size(), [&](std::size_t w) { write_window(fetched_[w]); });
    std::int64_t done = 0;
    for (const Window& window : fetched_) done += window.bytes.size();
    fetched_.clear();
    advance_(done);
  }

  void write_window(const Window& window) const {
    StoredTensor& tensor = catalog_.tensors[window.tensor];
    StoredShard& shard = tensor.shards[window.shard];
    const std::string_view data(window.data, window.bytes.size());
    for (std::int64_t at = 0; catalog_.has_checksums() && at < std::ssize(data);
         at += kChunkBytes) {
      shard.checksums[(window.bytes.start + at) / kChunkBytes] =
          crc32c(data.substr(at, kChunkBytes));
    }
    try {
      files_.at(shard.file).write(shard.offset + window.bytes.start, data);
    } catch (const CheckpointError& error) {
      fail<CheckpointError>("tensor {}: {}", quote(tensor.name), error.what());
    }
  }

  Catalog& catalog_;
  const Fetch& fetch_;
  const Advance& advance_;
  std::map<std::size_t, File> files_;
  std::vector<Window> batch_;
  std::int64_t batch_bytes_ = 0;
  std::vector<Window> fetched_;
  Arrival arrival_;
  std::optional<CpuSeries> series_;
};

}  // namespace

std::int64_t bytes_in_files(const Catalog& catalog, const std::vector<std::size_t>& files) {
  std::int64_t bytes = 0;
  for (const std::vector<Share>& shares : shares_by_group(catalog, files)) {
    for (const Share& share : shares) {
      for (const std::size_t s : share.shards)
        bytes += catalog.tensors[share.tensor].shard_bytes(s);
    }
  }
  return bytes;
}

void write_files(Catalog& catalog, const std::vector<std::size_t>& files, const Fetch& fetch,
                 const Advance& advance) {
  std::vector<std::string> created;
  try {
    std::span<const std::size_t> rest = files;
    for (const std::vector<Share>& shares : shares_by_group(catalog, files)) {
      const std::size_t count = std::min(rest.size(), kOpenFiles);
      GroupWriter(catalog, fetch, advance).write(rest.first(count), shares, created);
      rest = rest.subspan(count);
    }
  } catch (...) {
    for (const std::string& path : created) remove_file(path);
    throw;
  }
}

}  // namespace shardmesh::checkpoint
