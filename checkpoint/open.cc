// Catalog::open, which finds out what a path holds.

#include <algorithm>
#include <map>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/checksum.h"
#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/file.h"
#include "shardmesh/checkpoint/folder.h"
#include "shardmesh/checkpoint/index.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/fresh_path.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/pasted.h"

namespace shardmesh::checkpoint {
namespace {

/// Returns `read(file)`, and turns a fault that it finds into a CheckpointError naming the file.
template <class Read>
auto read_from(const std::string& path, Read read) {
  try {
    return read(File::open(path));
  } catch (const InvalidArgument& error) {
    fail<CheckpointError>("cannot use {}: {}", quote_path(path), error.what());
  }
}

std::string read_text(const File& file) {
  const std::int64_t bytes = file.size();
  if (bytes > limits::kIndexBytes) {
    fail("it is longer than the limit of {}", format_bytes(limits::kIndexBytes));
  }
  return decode_text(file.read({0, bytes}));
}

/// Adds a plain file to the catalog, and returns its tensors.
std::vector<StoredTensor> add_file(Catalog& catalog, const std::string& name) {
  return read_from(join_path(catalog.folder, name), [&](const File& file) {
    constexpr std::int64_t kEnoughToRecognise = 64;
    const std::uint64_t stamp = file.stamp();
    const std::int64_t bytes = file.size();
    const std::int64_t start =
        data_offset(file.read({0, std::min(bytes, kEnoughToRecognise)}), bytes);
    const std::string head = file.read({0, start});
    Header header = parse_header(std::string_view(head).substr(kLengthBytes), bytes - start);
    if (header.holds_shards) {
      fail("it has only one device's shards; give the folder that holds it and {}", kIndexName);
    }
    std::vector<StoredTensor> tensors;
    tensors.reserve(header.entries.size());
    for (Header::Entry& entry : header.entries) {
      tensors.push_back(StoredTensor::whole(std::move(entry.name), entry.dtype,
                                            std::move(entry.shape),
                                            {catalog.files.size(), start + entry.bytes.start}));
      tensors.back().foreign = std::move(entry.foreign);
    }
    catalog.files.push_back({name, bytes, start, crc32c(head), stamp});
    catalog.identity = Hasher().add(catalog.identity).add(crc32c(head)).value();
    return tensors;
  });
}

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

/// The file that stands for a folder's checkpoint. Transformers also prefers the lone file.
std::string entry_of(const std::string& folder) {
  const std::vector<std::string> names = list_folder(folder);
  for (const std::string_view name : {kIndexName, kLoneFileName, kWeightMapName}) {
    if (std::binary_search(names.begin(), names.end(), name)) return std::string(name);
  }
  std::string hint =
      fmt::format("it has no {}, {} or {}", kIndexName, kLoneFileName, kWeightMapName);
  for (const std::string_view suffix : {".safetensors.index.json", ".safetensors"}) {
    const auto other = std::find_if(names.begin(), names.end(),
                                    [&](const std::string& n) { return n.ends_with(suffix); });
    if (other == names.end()) continue;
    hint += generation_of(*other) ? ", so no save to it has finished"
                                  : fmt::format("; to read {}, give its path", quote(*other));
    break;
  }
  fail<CheckpointError>("{} holds no checkpoint: {}", quote_path(folder), hint);
}

}  // namespace

Catalog Catalog::open(const std::string& path) {
  refresh_path(path);
  const std::string entry = is_folder(path) ? join_path(path, entry_of(path)) : path;
  const std::string name = entry.substr(entry.rfind('/') + 1);
  const std::string folder = entry.substr(0, entry.size() - name.size());
  Catalog catalog{.folder = folder};
  if (name == kIndexName) {
    catalog = read_from(entry, [](const File& file) { return parse_index(read_text(file)); });
    catalog.folder = folder;
    return catalog;
  }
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

}  // namespace shardmesh::checkpoint
