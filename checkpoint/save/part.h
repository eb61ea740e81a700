#pragma once

#include <optional>
#include <string>

#include "shardmesh/checkpoint/catalog.h"

/// A flat dict of tensors is saved by just the processes that hold them. When those are only a
/// *part* of the job, nothing tells them whether the other ranks will save to the same folder, as
/// pipeline stages do, or never will. So the first part commits alone, and the parts of the same
/// turn add to its checkpoint. After that the folder shows that they belong together.
namespace shardmesh::checkpoint {

/// Counts a save of this process to the folder, and returns what `Parts::save` is for it. It is
/// empty in a process that is alone.
std::string next_turn(const std::string& directory);

/// Whether the parts of an earlier turn made the folder's checkpoint together.
bool was_saved_in_parts(const std::string& directory, const std::string& turn);

/// The folder's checkpoint, if it has something that `catalog` lacks and a part of this turn made
/// it. Throws InvalidArgument if another save made it.
std::optional<Catalog> find_other_part(std::string_view operation, const Catalog& catalog,
                                       const std::string& turn);

/// Adds the tensors that `catalog` lacks, and their files.
void join_parts(Catalog& catalog, Catalog other);

}  // namespace shardmesh::checkpoint
