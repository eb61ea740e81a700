// The input is a file of torch.distributed.checkpoint: its metadata, an archive, or a bare pickle.

#include "shardmesh/checkpoint/dcp/archive.h"
#include "shardmesh/checkpoint/dcp/metadata.h"
#include "shardmesh/checkpoint/dcp/pickle.h"
#include "shardmesh/core/error.h"
#include "shardmesh/tests/fuzz/fuzz.h"

namespace shardmesh::checkpoint::dcp {
namespace {

void check_metadata(std::string_view bytes) {
  Metadata metadata;
  metadata.add(std::string(bytes), 0);
  for (const std::string& file : metadata.files)
    fuzz::require(!file.starts_with('/') && !file.starts_with("../"), "files are in the folder");
  for (auto& [name, listed] : metadata.tensors) {
    const StoredTensor tensor = to_stored(name, std::move(listed));
    std::int64_t elements = 0;
    for (std::size_t s = 0; s < tensor.shards.size(); ++s) {
      elements += num_elements(tensor.shard_shape(s));
      fuzz::require(
          tensor.foreign || elements == 0 || tensor.shards[s].file < metadata.files.size(),
          "each shard is in a listed file");
    }
    fuzz::require(elements == num_elements(tensor.shape), "the shards have each element once");
  }
}

ReadBytes reader_of(std::string_view bytes) {
  return [bytes](Range range) {
    fuzz::require(0 <= range.start && range.start <= range.stop && range.stop <= std::ssize(bytes),
                  "reads stay within the archive");
    return std::string(bytes.substr(range.start, range.size()));
  };
}

void check_tensor(std::string_view bytes) {
  const auto [found, strides] =
      find_elements(reader_of(bytes), {0, std::ssize(bytes)}, DType::kFloat32, {3, 2});
  const Dims steps = strides.empty() ? Dims{2, 1} : strides;
  fuzz::require(reader_of(bytes)(found).size() == sizeof(float) * (2 * steps[0] + steps[1] + 1),
                "the bytes run from the first element to the last");
}

void check_value(std::string_view bytes) {
  read_plain_value(reader_of(bytes), {0, std::ssize(bytes)});
}

void check_pickle(std::string_view bytes) { Pickle(std::string(bytes)).root().to_state(); }

}  // namespace
}  // namespace shardmesh::checkpoint::dcp

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardmesh::checkpoint::dcp;  // NOLINT(google-build-using-namespace)
  for (const auto check : {check_metadata, check_tensor, check_value, check_pickle}) {
    try {
      check(shardmesh::fuzz::as_text(data, size));
    } catch (const shardmesh::InvalidArgument&) {
      continue;
    }
  }
  return 0;
}
