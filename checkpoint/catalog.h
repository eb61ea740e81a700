#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/layout/layout.h"

namespace shardmesh::checkpoint {

/// One checksum covers this much of a shard, which is thus the least that a load reads. It fits in
/// a core's cache from the read through the check to the copy.
inline constexpr std::int64_t kChunkBytes = std::int64_t{256} << 10;

/// The pieces that one dimension is cut into. Each has ascending ranges, and every index is in
/// exactly one.
using Pieces = std::vector<std::vector<Range>>;

/// Dense, row-major elements in a file.
struct StoredShard {
  std::size_t file = 0;
  std::int64_t offset = 0;
  std::vector<std::uint32_t> checksums;  ///< By chunk.
  /// If not 0, what starts at `offset` is an archive of `torch.save` of this size, which has the
  /// elements in any order.
  std::int64_t archive_bytes = 0;

  bool operator==(const StoredShard&) const = default;
};

/// A tensor of a plain file that can be listed but not read.
struct Foreign {
  std::string dtype;  ///< As the file has it.
  std::int64_t bytes;
  std::string problem;
};

struct StoredTensor {
  std::string name;
  DType dtype = DType::kUInt8;
  Dims shape;
  std::string layout;
  std::vector<Pieces> grid;         ///< By dimension.
  std::vector<StoredShard> shards;  ///< One for each choice of pieces, in row-major order.
  std::optional<Foreign> foreign;   ///< If set, `dtype` means nothing.
  int packing = 1;  ///< The elements in a byte. Only the values of FP4 codes have 2.

  /// In one shard.
  static StoredTensor whole(std::string name, DType dtype, Dims shape, StoredShard shard);

  ShardRanges ranges(std::size_t shard) const;
  Dims shard_shape(std::size_t shard) const;
  std::int64_t shard_bytes(std::size_t shard) const;
  /// Whether the two are the same bytes of the same files, as tied tensors are.
  bool is_tied_to(const StoredTensor& other) const;
};

/// From a container to one of its items.
struct Step {
  enum class Kind : std::uint8_t { kText, kInteger, kList, kTuple };

  Kind kind;
  std::string key;
};
using Path = std::vector<Step>;

/// A leaf of a State that is no tensor.
struct StoredValue {
  std::string name;
  Path path;
  std::string encoded;
  /// Of the job that saved it, if it is a PerRank. Then `by_rank` stands for `encoded`.
  std::int32_t num_ranks = 0;
  std::map<std::int32_t, std::string> by_rank;
  std::optional<StoredShard> archive;  ///< Stands for `encoded` in PyTorch's folders.
  std::string problem;                 ///< Why that cannot be read, where the metadata shows it.
};

/// What the file of values calls its one tensor.
inline constexpr std::string_view kValuesName = "values";

/// For a save that only some of a job's processes made, without the others knowing.
struct Parts {
  std::string save;  ///< Equal for the saves that the job's ranks made to the folder in one turn.
  bool joined = false;  ///< Whether several such saves make up the checkpoint.
};

struct StoredFile {
  std::string name;
  std::int64_t bytes = 0;
  std::int64_t header_bytes = 0;  ///< All that precedes the data.
  std::uint32_t header_checksum = 0;
  std::uint64_t stamp = 0;  ///< Of a plain file, from when its header was read.
};

enum class Format : std::uint8_t { kShardmesh, kSafetensors, kHuggingFace, kTorch };

/// Where every element of a checkpoint is, whatever its format.
struct Catalog {
  Format format = Format::kShardmesh;
  std::string folder;
  std::vector<StoredFile> files;
  std::vector<StoredTensor> tensors;  ///< Sorted by name.
  /// Equal for copies of one checkpoint. Where there are no checksums, it covers only the headers.
  std::uint64_t identity = 0;
  std::vector<StoredValue> values;          ///< In their saved order. See `read_values`.
  std::optional<StoredTensor> values_file;  ///< A saved folder's values, as bytes.
  std::optional<Parts> parts;
  std::map<std::string, std::string> metadata;  ///< Of plain files' headers.
  std::string stem = "model";                   ///< Of the names of a Hugging Face folder's files.
  bool is_pipeline = false;  ///< Of diffusers. Each name starts with that of a subfolder.

  /// Reads the index or the headers at `path`. Throws CheckpointError.
  static Catalog open(const std::string& path);

  bool has_checksums() const { return format == Format::kShardmesh; }
  std::string path_of(std::size_t file) const;
  /// Null if there is none.
  const StoredTensor* find(std::string_view name) const;
  /// Throws CheckpointError for a foreign tensor.
  void check_readable(const StoredTensor& tensor) const;
  std::map<std::string, Dims> shapes() const;
  void sort_tensors();
};

/// Throws InvalidArgument unless safetensors and the index can hold the name.
void check_tensor_name(std::string_view operation, std::string_view name);

/// The dtype that a tensor of `dtype` gets under CheckpointOptions::dtype.
DType cast_dtype(std::string_view operation, DType dtype, std::optional<DType> wanted);

}  // namespace shardmesh::checkpoint
