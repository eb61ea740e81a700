#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/state.h"

/// Plain values as bytes, which `values.proto` defines. Bad ones throw InvalidArgument.
namespace shardmesh::checkpoint {

std::string encode_value(const State& value);
State decode_value(std::string_view bytes);

std::string encode_values(const std::vector<StoredValue>& values);
std::vector<StoredValue> decode_values(std::string_view bytes);

/// Sets the `values` of a saved folder's catalog, from its file of them. Throws CheckpointError.
void read_values(Catalog& catalog);
/// Writes the catalog's `values`, if it has any, to one more file. Its name is
/// `shard_name(number)`.
void write_values(Catalog& catalog, std::size_t number, std::string_view generation);

}  // namespace shardmesh::checkpoint
