#pragma once

#include <string>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/checkpoint.h"

/// A flat dict of tensors is saved by just the processes that hold them. When those are only a
/// *part* of the job, nothing tells them whether the other ranks will save to the same folder, as
/// pipeline stages do, or never will. So the first part commits alone, and the parts of the same
/// turn add to its checkpoint. After that the folder shows that they belong together.
namespace shardmesh::checkpoint {

/// Counts a save of this process to the folder, and returns what `Parts::save` is for it. It is
/// empty in a process that is alone.
std::string next_turn(const std::string& directory);

/// Whether the parts of an earlier turn made the folder's checkpoint together, and these tensors
/// are only some of it.
bool needs_other_parts(const std::string& directory, const std::string& turn,
                       const NamedViews& own);

/// Before a part commits `catalog`: adds the tensors that it lacks from the folder's checkpoint, if
/// a part of this turn made that, and returns a warning or nothing. Throws InvalidArgument if the
/// commit would erase something of another save.
std::string join_other_parts(std::string_view operation, Catalog& catalog, const std::string& turn);

}  // namespace shardmesh::checkpoint
