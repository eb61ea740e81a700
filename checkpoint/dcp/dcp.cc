#include "shardmesh/checkpoint/dcp/dcp.h"

#include <fnmatch.h>

#include <algorithm>
#include <unordered_set>

#include "shardmesh/checkpoint/checksum.h"
#include "shardmesh/checkpoint/dcp/archive.h"
#include "shardmesh/checkpoint/dcp/metadata.h"
#include "shardmesh/checkpoint/open.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/json.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint::dcp {
namespace {

/// The kinds of file that stand for a folder, of which the first that it has counts.
constexpr std::array kEntries = {".metadata", "__[0-9]*.metadata",
                                 "shard-[0-9]*-model-[0-9]*-of-[0-9]*.safetensors"};
constexpr std::string_view kShardingKey = "DCP_SHARDING_INFO";

std::vector<std::string> entries_among(const std::vector<std::string>& names) {
  std::vector<std::string> found;
  for (const char* glob : kEntries) {
    std::ranges::copy_if(names, std::back_inserter(found),
                         [&](const auto& name) { return fnmatch(glob, name.c_str(), 0) == 0; });
    if (!found.empty()) break;
  }
  // By rank, so that the first rank's copy of a replica is the one that is read.
  std::ranges::stable_sort(found, {}, &std::string::size);
  return found;
}

void list_file(Catalog& catalog, const std::string& name, const File& file) {
  catalog.files.push_back({name, file.size(), 0, 0, file.stamp()});
}

/// With safetensors as its serialisation, a file ends in one safetensors file of all its chunks.
/// Each chunk's place then has the start of that, and the size of its own elements.
class Embedded {
 public:
  explicit Embedded(const Catalog& catalog) : catalog_(catalog) {}

  void resolve(const StoredTensor& tensor, std::size_t s, StoredShard& shard) {
    auto& entries = headers_[{shard.file, shard.offset}];
    read_from(catalog_.path_of(shard.file), [&](const File& file) {
      if (entries.empty()) {
        PlacedHeader placed = read_header(file, shard.offset);
        for (Header::Entry& entry : placed.header.entries) {
          entry.bytes.start += placed.data_offset;
          entries.emplace(entry.name, std::move(entry));
        }
      }
      const auto entry = entries.find(tensor.name);
      if (entry == entries.end() || entry->second.foreign || entry->second.dtype != tensor.dtype ||
          entry->second.shape != tensor.shard_shape(s)) {
        fail("it lacks the chunk of tensor {} that the metadata lists", quote(tensor.name));
      }
      shard = {shard.file, entry->second.bytes.start};
    });
  }

 private:
  const Catalog& catalog_;
  std::map<std::pair<std::size_t, std::int64_t>, std::map<std::string, Header::Entry>> headers_;
};

void check_within(const Catalog& catalog, const std::string& name, const StoredShard& shard) {
  if (shard.archive_bytes > 0 &&
      shard.archive_bytes <= catalog.files[shard.file].bytes - shard.offset)
    return;
  fail<CheckpointError>("{} is truncated, and lacks the end of {}",
                        quote_path(catalog.path_of(shard.file)), quote(name));
}

void add_pickled(Catalog& catalog, const std::vector<std::string>& entries) {
  Metadata metadata;
  for (const std::string& name : entries) {
    read_from(join_path(catalog.folder, name), [&](const File& file) {
      list_file(catalog, name, file);
      std::string pickle = read_index_file(file);
      catalog.identity = Hasher().add(catalog.identity).add(crc32c(pickle)).value();
      metadata.add(std::move(pickle), entries.size());
    });
  }
  for (const std::string& name : metadata.files)
    list_file(catalog, name, File::open(join_path(catalog.folder, name)));

  Embedded embedded(catalog);
  for (auto& [name, listed] : metadata.tensors) {
    StoredTensor& tensor = catalog.tensors.emplace_back(to_stored(name, std::move(listed)));
    for (std::size_t s = 0; !tensor.foreign && s < tensor.shards.size(); ++s) {
      const std::int64_t bytes = tensor.shard_bytes(s);
      if (bytes > 0) check_within(catalog, name, tensor.shards[s]);
      if (bytes > 0 && tensor.shards[s].archive_bytes == bytes)
        embedded.resolve(tensor, s, tensor.shards[s]);
    }
  }
  std::unordered_set<std::string> seen;
  for (StoredValue& value : metadata.values) {
    if (value.archive) check_within(catalog, value.name, *value.archive);
    if (seen.insert(value.name).second) catalog.values.push_back(std::move(value));
  }
}

/// What `HuggingFaceStorageWriter` leaves unconsolidated. It states no shapes but the chunks'.
void add_shard_files(Catalog& catalog, const std::vector<std::string>& entries) {
  std::map<std::string, Listed> tensors;
  for (const std::string& name : entries) {
    catalog.metadata.clear();
    const std::vector<StoredTensor> chunks = add_file(catalog, name);
    read_from(join_path(catalog.folder, name), [&](const File& /*file*/) {
      const auto text = catalog.metadata.find(std::string(kShardingKey));
      if (text == catalog.metadata.end()) fail("its metadata has no {}", kShardingKey);
      const JsonDocument info(text->second);
      std::map<std::string_view, Dims> starts;
      for (const JsonValue& member : info.root().members())
        starts[member.key()] = member["saved_offsets"].counts();
      for (const StoredTensor& chunk : chunks) {
        const Dims& start = starts[chunk.name];
        const std::string dtype =
            chunk.foreign ? chunk.foreign->dtype : std::string(shardmesh::name(chunk.dtype));
        Listed& tensor = tensors.try_emplace(chunk.name, Listed{dtype, chunk.shape}).first->second;
        if (start.size() != chunk.shape.size() || tensor.shape.size() != start.size() ||
            tensor.dtype != dtype)
          fail("its chunk of tensor {} does not fit its offsets, or the others", quote(chunk.name));
        if (num_elements(chunk.shape) == 0) continue;
        for (std::size_t d = 0; d < start.size(); ++d)
          tensor.shape[d] =
              std::max(tensor.shape[d], std::min(start[d], limits::kTensorBytes) + chunk.shape[d]);
        tensor.chunks.push_back({start, chunk.shape, chunk.shards[0]});
      }
    });
  }
  for (auto& [name, listed] : tensors)
    catalog.tensors.push_back(to_stored(name, std::move(listed)));
}

}  // namespace

bool recognises(const std::vector<std::string>& names) { return !entries_among(names).empty(); }

Catalog open(const std::string& folder, const std::vector<std::string>& names) {
  Catalog catalog{.format = Format::kTorch, .folder = folder};
  const std::vector<std::string> entries = entries_among(names);
  try {
    entries[0].ends_with(".metadata") ? add_pickled(catalog, entries)
                                      : add_shard_files(catalog, entries);
  } catch (const InvalidArgument& error) {
    fail<CheckpointError>("cannot use {}: {}", quote_path(folder), error.what());
  }
  return catalog;
}

State read_value(const Catalog& catalog, const StoredValue& value) {
  const StoredShard shard = value.archive.value_or(StoredShard());
  try {
    return read_from(catalog.path_of(shard.file), [&](const File& file) {
      if (!value.problem.empty()) fail("{}", value.problem);
      if (file.stamp() != catalog.files[shard.file].stamp)
        fail("it changed while it was being read");
      return read_plain_value([&](Range bytes) { return file.read(bytes); },
                              {shard.offset, shard.offset + shard.archive_bytes});
    });
  } catch (const CheckpointError& error) {
    fail<CheckpointError>("value {}: {}; the rest can be read if it is left out", quote(value.name),
                          error.what());
  }
}

}  // namespace shardmesh::checkpoint::dcp
