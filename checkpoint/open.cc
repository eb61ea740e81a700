#include "shardmesh/checkpoint/open.h"

#include <algorithm>
#include <map>

#include "shardmesh/checkpoint/checksum.h"
#include "shardmesh/checkpoint/dcp/dcp.h"
#include "shardmesh/checkpoint/folder.h"
#include "shardmesh/checkpoint/hub/names.h"
#include "shardmesh/checkpoint/index.h"
#include "shardmesh/core/fresh_path.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

std::string read_text(const File& file) { return decode_text(read_index_file(file)); }

void add_weight_map(Catalog& catalog, const std::string& name) {
  const WeightMap map = read_from(join_path(catalog.folder, name), [](const File& file) {
    return parse_weight_map(read_text(file));
  });
  std::map<std::string_view, std::vector<std::string_view>> by_file;
  for (const auto& entry : map) by_file[entry.second].push_back(entry.first);
  for (const auto& [file, names] : by_file) {
    Catalog held;
    try {
      held.tensors = add_file(catalog, std::string(file));
    } catch (const CheckpointError& error) {
      fail<CheckpointError>("{}; the index puts tensor {} there", error.what(), quote(names[0]));
    }
    held.sort_tensors();
    for (const std::string_view tensor : names) {
      if (held.find(tensor) == nullptr) {
        fail<CheckpointError>("{} lacks tensor {}, which {} puts there",
                              quote_path(catalog.path_of(catalog.files.size() - 1)), quote(tensor),
                              quote(name));
      }
      catalog.tensors.push_back(*held.find(tensor));
    }
  }
}

/// `name` is a safetensors file or a weight map.
Catalog open_plain(const std::string& folder, const std::string& name) {
  Catalog catalog{.folder = folder};
  if (name.ends_with(".json")) {
    catalog.format = Format::kHuggingFace;
    add_weight_map(catalog, name);
  } else {
    catalog.format = Format::kSafetensors;
    catalog.tensors = add_file(catalog, name);
  }
  catalog.sort_tensors();
  return catalog;
}

Catalog open_file(const std::string& path) {
  const std::string name = path.substr(path.rfind('/') + 1);
  const std::string folder = path.substr(0, path.size() - name.size());
  if (name != kIndexName) return open_plain(folder, name);
  Catalog catalog = read_from(path, [](const File& file) { return parse_index(read_text(file)); });
  catalog.folder = folder;
  return catalog;
}

[[noreturn]] void refuse_folder(const std::string& folder, const std::vector<std::string>& names) {
  std::string hint = fmt::format("it has no {}, {} or {}", kIndexName, lone_file_name(kStems[0]),
                                 weight_map_name(kStems[0]));
  for (const std::string_view suffix : {".safetensors.index.json", ".safetensors", ".distcp"}) {
    const auto other = std::ranges::find_if(names, [&](auto& n) { return n.ends_with(suffix); });
    if (other == names.end()) continue;
    hint += suffix == ".distcp"     ? ", and the .metadata of its .distcp files is missing"
            : generation_of(*other) ? ", so no save to it has finished"
                                    : fmt::format("; to read {}, give its path", quote(*other));
    break;
  }
  fail<CheckpointError>("{} holds no checkpoint: {}", quote_path(folder), hint);
}

Catalog open_pipeline(const std::string& folder, const std::vector<std::string>& names) {
  Catalog catalog{.format = Format::kHuggingFace, .folder = folder, .is_pipeline = true};
  for (const std::string& name : names) {
    const std::string path = join_path(folder, name);
    if (name.starts_with('.') || !is_folder(path)) continue;
    const std::vector<std::string> inside = list_folder(path);
    const std::optional<std::string> weights = find_weights(inside);
    if (!weights && std::ranges::binary_search(inside, kConfigName)) refuse_folder(path, inside);
    if (!weights) continue;  // A scheduler or a tokenizer.
    Catalog model = open_plain(path, *weights);
    for (StoredTensor& tensor : model.tensors) {
      tensor.name.insert(0, name + '.');
      tensor.shards[0].file += catalog.files.size();
      catalog.tensors.push_back(std::move(tensor));
    }
    for (const StoredFile& file : model.files)
      catalog.files.emplace_back(file).name = join_path(name, file.name);
    catalog.identity = Hasher().add(catalog.identity).add(model.identity).value();
  }
  catalog.sort_tensors();
  return catalog;
}

}  // namespace

std::string read_index_file(const File& file) {
  const std::int64_t bytes = file.size();
  if (bytes > limits::kIndexBytes)
    fail("it is longer than the limit of {}", format_bytes(limits::kIndexBytes));
  return file.read({0, bytes});
}

PlacedHeader read_header(const File& file, std::int64_t start) {
  constexpr std::int64_t kEnoughToRecognise = 64;
  const std::int64_t bytes = file.size() - start;
  const std::int64_t length =
      data_offset(file.read({start, start + std::min(bytes, kEnoughToRecognise)}), bytes);
  const std::string head = file.read({start, start + length});
  return {parse_header(std::string_view(head).substr(kLengthBytes), bytes - length), start + length,
          crc32c(head)};
}

std::vector<StoredTensor> add_file(Catalog& catalog, const std::string& name) {
  return read_from(join_path(catalog.folder, name), [&](const File& file) {
    const std::uint64_t stamp = file.stamp();
    auto [header, start, checksum] = read_header(file);
    if (header.holds_shards)
      fail("it has only one device's shards; give the folder that holds it and {}", kIndexName);
    std::vector<StoredTensor> tensors;
    tensors.reserve(header.entries.size());
    for (Header::Entry& entry : header.entries) {
      tensors.push_back(StoredTensor::whole(std::move(entry.name), entry.dtype,
                                            std::move(entry.shape),
                                            {catalog.files.size(), start + entry.bytes.start}));
      tensors.back().foreign = std::move(entry.foreign);
    }
    catalog.files.push_back({name, file.size(), start, checksum, stamp});
    catalog.metadata.merge(header.metadata);
    catalog.identity = Hasher().add(catalog.identity).add(checksum).value();
    return tensors;
  });
}

Catalog Catalog::open(const std::string& path) {
  refresh_path(path);
  if (!is_folder(path)) return open_file(path);
  const std::vector<std::string> names = list_folder(path);
  if (std::ranges::binary_search(names, kIndexName)) return open_file(join_path(path, kIndexName));
  if (const auto weights = find_weights(names)) {
    Catalog catalog = open_plain(path, *weights);
    catalog.stem = weights->substr(0, weights->find('.'));
    return catalog;
  }
  if (dcp::recognises(names)) return dcp::open(path, names);
  if (std::ranges::binary_search(names, kPipelineName)) return open_pipeline(path, names);
  refuse_folder(path, names);
}

}  // namespace shardmesh::checkpoint
