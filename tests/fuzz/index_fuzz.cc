// The input is an index of either kind.

#include "shardmesh/checkpoint/checksum.h"
#include "shardmesh/checkpoint/copies.h"
#include "shardmesh/checkpoint/index.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/json.h"
#include "shardmesh/tests/fuzz/fuzz.h"

namespace shardmesh::checkpoint {
namespace {

/// With the right checksum, which a mutation would never hit upon.
std::string sealed(std::string_view text) {
  const JsonDocument document(text);
  const std::string body = document.root().canonical("checksum");
  return fmt::format(R"({{"checksum":"{:08x}",{})", crc32c(body), body.substr(1));
}

void check_tensor(const Catalog& catalog, const StoredTensor& tensor) {
  const Portion whole = Portion::dense(
      StoredTensor::whole(tensor.name, tensor.dtype, tensor.shape, {}).ranges(0), tensor.dtype);
  std::int64_t elements = 0;
  for (const std::size_t s : ShardFinder(tensor).find(whole.ranges)) {
    const StoredShard& shard = tensor.shards.at(s);
    for (const BoxOp& copy :
         copies_between(Portion::dense(tensor.ranges(s), tensor.dtype), whole)) {
      const std::int64_t end = reach(copy, CopyEnd::kSource).stop;
      fuzz::require(shard.offset + end <= catalog.files.at(shard.file).bytes,
                    "a load stays within the file");
      fuzz::require(ceil_div(end, kChunkBytes) <= std::ssize(shard.checksums),
                    "all that it reads has a checksum");
      elements += num_elements(copy.extent);
    }
  }
  fuzz::require(elements == num_elements(tensor.shape), "a load writes each element once");
}

void check_index(std::string_view text) {
  Catalog catalog;
  try {
    catalog = parse_index(sealed(text));
  } catch (const InvalidArgument&) {
    return;
  }
  for (const StoredTensor& tensor : catalog.tensors) check_tensor(catalog, tensor);
  const std::string written = write_index(catalog);
  fuzz::require(write_index(parse_index(written)) == written, "an index can be written back");
}

void check_weight_map(std::string_view text) {
  try {
    for (const auto& entry : parse_weight_map(text)) {
      const std::string& file = entry.second;
      fuzz::require(!file.starts_with('/') && !file.starts_with("../"), "files are in the folder");
    }
  } catch (const InvalidArgument&) {
    return;
  }
}

}  // namespace
}  // namespace shardmesh::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  shardmesh::checkpoint::check_index(shardmesh::fuzz::as_text(data, size));
  shardmesh::checkpoint::check_weight_map(shardmesh::fuzz::as_text(data, size));
  return 0;
}
