#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"

/// A safetensors file is the length of its header in 8 bytes, the header in JSON, and the data.
namespace shardmesh::checkpoint {

inline constexpr std::string_view kSafetensorsSuffix = ".safetensors";
inline constexpr std::string_view kMetadataKey = "__metadata__";
inline constexpr std::int64_t kLengthBytes = 8;

struct Header {
  struct Entry {
    std::string name;
    DType dtype;
    Dims shape;
    Range bytes;  ///< From the start of the data.
    std::optional<Foreign> foreign;
  };

  std::vector<Entry> entries;  ///< In the order of their data, which has no gaps.
  bool holds_shards = false;   ///< The entries are parts of a checkpoint's tensors.
  std::map<std::string, std::string> metadata;  ///< The rest of it.
};

/// Where the data starts in a file that begins with `start`: 64 bytes, or all if it has fewer.
/// Throws InvalidArgument, saying what the file seems to be.
std::int64_t data_offset(std::string_view start, std::int64_t file_bytes);

/// Throws InvalidArgument unless the entries cover `data_bytes` exactly.
Header parse_header(std::string_view json, std::int64_t data_bytes);

/// All that precedes the data. complex128, which safetensors lacks, becomes pairs of F64.
/// A file's F4 counts values, so its last dimension is twice that of the tensor.
std::string write_header(const Header& header);

}  // namespace shardmesh::checkpoint
