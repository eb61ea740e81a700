#pragma once

#include <string>

namespace shardmesh {

/// Call before looking for a name that another machine may have made or replaced in this folder.
/// NFS remembers lookups, failed ones too, for up to a minute, but checks them again once the
/// folder has been opened. A folder that cannot be opened is left for the lookup to report.
void refresh_folder(const std::string& folder);

/// Likewise for every folder that leads to `path`.
void refresh_path(const std::string& path);

}  // namespace shardmesh
