#pragma once

#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"

namespace shardmesh::checkpoint {

/// What a catalog says of the given files, once they are written.
std::string record_of(const Catalog& catalog, const std::vector<std::size_t>& files);

/// The catalog of all members' files. Throws Disagreement unless they have every shard.
Catalog merge_records(std::string_view operation, std::vector<std::string> records);

}  // namespace shardmesh::checkpoint
