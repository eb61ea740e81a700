#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"

/// The two kinds of index: ours, which `docs/checkpoints.md` defines, and Hugging Face's.
namespace shardmesh::checkpoint {

inline constexpr std::string_view kIndexName = "shardmesh.index.json";

std::string write_index(const Catalog& catalog);
/// Leaves the folder unset. Throws InvalidArgument unless each element is in exactly one shard,
/// each shard lies within its file, and the index matches its own checksum.
Catalog parse_index(std::string_view text);

/// The name of each tensor, and of its file.
using WeightMap = std::vector<std::pair<std::string, std::string>>;

std::string write_weight_map(const Catalog& catalog);
/// Throws InvalidArgument.
WeightMap parse_weight_map(std::string_view text);

}  // namespace shardmesh::checkpoint
