#pragma once

#include <string>
#include <string_view>

/// A process has at most one save in the background.
namespace shardmesh::checkpoint {

/// Returns when it has ended, in whatever way.
void await_background_save();
/// Likewise, if it is to that folder.
void await_background_save_to(const std::string& path);
/// Throws CheckpointError if it has failed, and nobody has been told.
void throw_background_error(std::string_view operation);

}  // namespace shardmesh::checkpoint
