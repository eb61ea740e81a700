#pragma once

#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/state.h"

/// The folders of `torch.distributed.checkpoint`. Errors are CheckpointError.
namespace shardmesh::checkpoint::dcp {

/// Whether a folder with these sorted names is one.
bool recognises(const std::vector<std::string>& names);
Catalog open(const std::string& folder, const std::vector<std::string>& names);

State read_value(const Catalog& catalog, const StoredValue& value);

}  // namespace shardmesh::checkpoint::dcp
