#include "shardmesh/checkpoint/save/record.h"

#include <algorithm>
#include <map>

#include "shardmesh/checkpoint/calls.pb.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

using calls::Record;

void describe(const StoredTensor& tensor, Record::Form& form) {
  form.set_dtype(static_cast<std::uint32_t>(tensor.dtype));
  form.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  form.set_layout(tensor.layout);
  for (const Pieces& pieces : tensor.grid) {
    Record::Dimension& dimension = *form.add_grid();
    for (const std::vector<Range>& ranges : pieces) {
      Record::Piece& piece = *dimension.add_pieces();
      for (const Range range : ranges) {
        piece.add_ends(range.start);
        piece.add_ends(range.stop);
      }
    }
  }
}

void take_form(const Record::Form& form, StoredTensor& tensor) {
  tensor.dtype = static_cast<DType>(form.dtype());
  tensor.shape = {form.shape().begin(), form.shape().end()};
  tensor.layout = form.layout();
  std::size_t shards = 1;
  for (const Record::Dimension& dimension : form.grid()) {
    Pieces& pieces = tensor.grid.emplace_back();
    for (const Record::Piece& piece : dimension.pieces()) {
      std::vector<Range>& ranges = pieces.emplace_back();
      for (int e = 0; e < piece.ends_size(); e += 2)
        ranges.push_back({piece.ends(e), piece.ends(e + 1)});
    }
    shards *= pieces.size();
  }
  tensor.shards.resize(shards);
}

}  // namespace

std::string record_of(const Catalog& catalog, const std::vector<std::size_t>& files) {
  Record record;
  for (const std::size_t f : files) {
    Record::File& file = *record.add_files();
    file.set_name(catalog.files[f].name);
    file.set_bytes(catalog.files[f].bytes);
    file.set_header_bytes(catalog.files[f].header_bytes);
    file.set_header_checksum(catalog.files[f].header_checksum);
  }
  for (const StoredTensor& tensor : catalog.tensors) {
    Record::Tensor* entry = nullptr;
    for (std::size_t s = 0; s < tensor.shards.size(); ++s) {
      const StoredShard& stored = tensor.shards[s];
      const auto file = std::ranges::lower_bound(files, stored.file);
      if (file == files.end() || *file != stored.file) continue;
      if (entry == nullptr) (entry = record.add_tensors())->set_name(tensor.name);
      if (s == 0) describe(tensor, *entry->mutable_form());
      Record::Shard& shard = *entry->add_shards();
      shard.set_number(s);
      shard.set_file(file - files.begin());
      shard.set_offset(stored.offset);
      shard.mutable_checksums()->Add(stored.checksums.begin(), stored.checksums.end());
    }
  }
  return record.SerializeAsString();
}

Catalog merge_records(std::string_view operation, std::vector<std::string> records) {
  Catalog catalog;
  std::map<std::string, StoredTensor> tensors;
  for (std::string& bytes : records) {
    Record record;
    record.ParseFromString(std::exchange(bytes, {}));
    for (const Record::Tensor& entry : record.tensors()) {
      StoredTensor& tensor = tensors[entry.name()];
      if (entry.has_form()) take_form(entry.form(), tensor);
      for (const Record::Shard& shard : entry.shards()) {
        tensor.shards.resize(std::max(tensor.shards.size(), shard.number() + 1));
        tensor.shards[shard.number()] = {catalog.files.size() + shard.file(),
                                         shard.offset(),
                                         {shard.checksums().begin(), shard.checksums().end()}};
      }
    }
    for (const Record::File& file : record.files())
      catalog.files.push_back(
          {file.name(), file.bytes(), file.header_bytes(), file.header_checksum()});
  }
  catalog.tensors.reserve(tensors.size());
  for (auto& [name, tensor] : tensors) {
    if (std::ranges::count(tensor.shards, 0, &StoredShard::offset) > 0)
      fail<Disagreement>("{}: no rank wrote some shards of tensor {}", operation, quote(name));
    catalog.tensors.emplace_back(std::move(tensor)).name = name;
  }
  return catalog;
}

}  // namespace shardmesh::checkpoint
