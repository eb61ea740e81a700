#include "shardmesh/checkpoint/index.h"

#include <algorithm>
#include <charconv>

#include "shardmesh/checkpoint/checksum.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/json.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

constexpr std::int64_t kLatestVersion = 2;
constexpr std::size_t kDigits = 8;

/// Appends "[a,b]", where `write` appends each item.
template <class Items, class Write>
void write_list(std::string& out, const Items& items, Write write) {
  out += '[';
  for (const auto& item : items) {
    if (&item != items.data()) out += ',';
    write(item);
  }
  out += ']';
}

void write_tensor(std::string& out, const StoredTensor& tensor) {
  out += fmt::format(R"({}:{{"dtype":"{}","layout":{},"pieces":)", JsonText(tensor.name).text(),
                     name(tensor.dtype), JsonText(tensor.layout).text());
  write_list(out, tensor.grid, [&](const Pieces& pieces) {
    write_list(out, pieces, [&](const std::vector<Range>& piece) {
      write_list(out, piece, [&](Range r) { out += fmt::format("[{},{}]", r.start, r.stop); });
    });
  });
  out += fmt::format(R"(,"shape":[{}],"shards":)", fmt::join(tensor.shape, ","));
  write_list(out, tensor.shards, [&](const StoredShard& shard) {
    out += fmt::format(R"([{},{},"{:08x}"])", shard.file, shard.offset,
                       fmt::join(shard.checksums, ""));
  });
  out += '}';
}

std::vector<std::uint32_t> read_checksums(const JsonValue& value, std::size_t count) {
  const std::string_view hex = value.string();
  if (hex.size() != count * kDigits) {
    fail("{} has {} digits of checksums in place of {}", quote(value.key()), hex.size(),
         count * kDigits);
  }
  std::vector<std::uint32_t> checksums(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::string_view digits = hex.substr(i * kDigits, kDigits);
    const char* end = digits.data() + digits.size();
    if (std::from_chars(digits.data(), digits.data() + digits.size(), checksums[i], 16).ptr !=
        end) {
      fail("the checksum {} is not hexadecimal", quote(digits));
    }
  }
  return checksums;
}

Pieces read_pieces(const JsonValue& value, std::size_t dim, std::int64_t size) {
  Pieces pieces;
  std::vector<Range> all;
  for (const JsonValue& piece : value.items()) {
    std::vector<Range>& ranges = pieces.emplace_back();
    for (const JsonValue& range : piece.items()) {
      const Dims ends = range.counts();
      if (ends.size() != 2 || ends[0] >= ends[1] || ends[1] > size) {
        fail("{} is not a range of dimension {}, whose size is {}", quote(range.canonical()), dim,
             size);
      }
      if (!ranges.empty() && ends[0] < ranges.back().start) {
        fail("the ranges of a piece of dimension {} are out of order", dim);
      }
      all.push_back(ranges.emplace_back(Range{ends[0], ends[1]}));
    }
  }
  std::sort(all.begin(), all.end(), [](Range a, Range b) { return a.start < b.start; });
  all.push_back({size, size});
  std::int64_t end = 0;
  for (const Range range : all) {
    if (range.start < end) {
      fail("its shards overlap at indices {}:{} of dimension {}", range.start,
           std::min(end, range.stop), dim);
    }
    if (range.start > end)
      fail("no shard has indices {}:{} of dimension {}", end, range.start, dim);
    end = range.stop;
  }
  if (pieces.empty()) fail("dimension {} has no pieces", dim);
  return pieces;
}

StoredShard read_shard(const JsonValue& value, std::int64_t bytes,
                       const std::vector<StoredFile>& files) {
  const std::vector<JsonValue> fields = value.items();
  if (fields.size() != 3) fail("a shard is not [file, offset, checksums]");
  StoredShard shard{static_cast<std::size_t>(fields[0].count()), fields[1].count(),
                    read_checksums(fields[2], ceil_div(bytes, kChunkBytes))};
  if (shard.file >= files.size()) fail("a shard is in file {}, which is not listed", shard.file);
  const StoredFile& file = files[shard.file];
  check_inside_folder(file.name);
  if (shard.offset < file.header_bytes || shard.offset > file.bytes - bytes) {
    fail("a shard of {} bytes at {} is not within the data of {}", bytes, shard.offset,
         quote_path(file.name));
  }
  return shard;
}

StoredTensor read_tensor(const JsonValue& value, const std::vector<StoredFile>& files) {
  StoredTensor tensor{std::string(value.key()), parse_dtype(value["dtype"].string()),
                      value["shape"].counts(), std::string(value["layout"].string())};
  check_tensor_name("name", tensor.name);
  check_shape("shape", tensor.shape, tensor.dtype);
  const std::vector<JsonValue> dims = value["pieces"].items();
  if (dims.size() != tensor.shape.size()) {
    fail("shape {} has pieces for {} dimensions", to_string(tensor.shape), dims.size());
  }
  const std::vector<JsonValue> shards = value["shards"].items();
  std::size_t wanted = 1;
  for (std::size_t d = 0; d < dims.size(); ++d) {
    tensor.grid.push_back(read_pieces(dims[d], d, tensor.shape[d]));
    wanted = std::min(wanted * tensor.grid[d].size(), shards.size() + 1);
  }
  if (wanted != shards.size()) {
    fail("its {} shards are too {} for its pieces", shards.size(),
         wanted > shards.size() ? "few" : "many");
  }
  for (std::size_t s = 0; s < shards.size(); ++s) {
    tensor.shards.push_back(read_shard(shards[s], tensor.shard_bytes(s), files));
  }
  return tensor;
}

StoredFile read_file(const JsonValue& value) {
  StoredFile file{std::string(value["name"].string()), value["bytes"].count(),
                  value["header_bytes"].count(), read_checksums(value["header_checksum"], 1)[0]};
  if (file.header_bytes > std::min(file.bytes, kLengthBytes + limits::kHeaderBytes)) {
    fail("{} cannot have a header of {} bytes", quote_path(file.name), file.header_bytes);
  }
  return file;
}

/// Runs `read`, and adds the tensor's name to its error.
template <class Read>
void for_tensor(std::string_view tensor, Read read) {
  try {
    read();
  } catch (const InvalidArgument& error) {
    fail("tensor {}: {}", quote(tensor), error.what());
  }
}

}  // namespace

// Written in canonical form but for the line breaks, so the checksum needs no second pass.
std::string write_index(const Catalog& catalog) {
  std::string out = R"({"files":)";
  write_list(out, catalog.files, [&](const StoredFile& file) {
    out += '\n';
    out += fmt::format(R"({{"bytes":{},"header_bytes":{},"header_checksum":"{:08x}","name":{}}})",
                       file.bytes, file.header_bytes, file.header_checksum,
                       JsonText(file.name).text());
  });
  out += ",\n\"format\":\"shardmesh\",\n";
  if (const std::optional<Parts>& parts = catalog.parts) {
    out += fmt::format("\"parts\":{{\"joined\":{:d},\"save\":{}}},\n", parts->joined,
                       JsonText(parts->save).text());
  }
  out += "\"tensors\":{";
  for (const StoredTensor& tensor : catalog.tensors) {
    out += &tensor == catalog.tensors.data() ? "\n" : ",\n";
    write_tensor(out, tensor);
  }
  out += "},\n";
  if (catalog.values_file) {
    write_tensor(out, *catalog.values_file);
    out += ",\n";
  }
  out += fmt::format("\"version\":{}", catalog.parts || catalog.values_file ? 2 : 1);
  std::string canonical = out + '}';
  std::erase(canonical, '\n');
  out += fmt::format(",\n\"checksum\":\"{:08x}\"}}\n", crc32c(canonical));
  if (std::ssize(out) > limits::kIndexBytes) {
    fail("the index would pass the limit of {}; save the tensors in several folders",
         format_bytes(limits::kIndexBytes));
  }
  return out;
}

Catalog parse_index(std::string_view text) {
  const JsonDocument document(text);
  const JsonValue root = document.root();
  if (root["format"].string() != "shardmesh") fail("it is not a shardmesh index");
  const std::int64_t version = root["version"].count();
  if (version < 1 || version > kLatestVersion) {
    fail("it has format version {}, and this shardmesh reads versions 1 to {}{}", version,
         kLatestVersion, version > kLatestVersion ? "; upgrade shardmesh" : "");
  }
  Catalog catalog;
  for (const JsonValue& file : root["files"].items()) catalog.files.push_back(read_file(file));
  for (const JsonValue& tensor : root["tensors"].members()) {
    for_tensor(tensor.key(),
               [&] { catalog.tensors.push_back(read_tensor(tensor, catalog.files)); });
  }
  if (const auto values = root.find(kValuesName); values && version >= 2) {
    const StoredTensor& file = catalog.values_file.emplace(read_tensor(*values, catalog.files));
    if (file.dtype != DType::kUInt8 || file.shape.size() != 1 ||
        file.shape[0] > limits::kValueBytes) {
      fail("its values are not a list of at most {} bytes", limits::kValueBytes);
    }
  }
  if (const auto parts = root.find("parts"); parts && version >= 2)
    catalog.parts = {std::string((*parts)["save"].string()), (*parts)["joined"].count() != 0};
  for (const StoredFile& file : catalog.files) check_inside_folder(file.name);
  catalog.sort_tensors();
  // Last, because the faults above can be named more exactly.
  catalog.identity = crc32c(root.canonical("checksum"));
  if (catalog.identity != read_checksums(root["checksum"], 1)[0]) {
    fail("it was altered, and no longer matches its own checksum");
  }
  return catalog;
}

std::string write_weight_map(const Catalog& catalog) {
  std::int64_t bytes = 0;
  std::vector<std::string> lines;
  for (const StoredTensor& tensor : catalog.tensors) {
    bytes += tensor.shard_bytes(0);
    lines.push_back(fmt::format("    {}: {}", JsonText(tensor.name).text(),
                                JsonText(catalog.files[tensor.shards[0].file].name).text()));
  }
  return fmt::format(
      "{{\n  \"metadata\": {{\"total_size\": {}}},\n  \"weight_map\": {{\n{}\n  }}\n}}\n", bytes,
      fmt::join(lines, ",\n"));
}

WeightMap parse_weight_map(std::string_view text) {
  const JsonDocument document(text);
  WeightMap map;
  for (const JsonValue& member : document.root()["weight_map"].members()) {
    for_tensor(member.key(), [&] { check_inside_folder(member.string()); });
    map.emplace_back(member.key(), member.string());
  }
  return map;
}

}  // namespace shardmesh::checkpoint
