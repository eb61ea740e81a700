#pragma once

#include <span>

#include "shardmesh/device/exec/executable.h"

namespace shardmesh {

/// Throws InvalidArgument if the owner of some memory of the requests has freed or moved it. Other
/// processes cannot know that, so to them the call counts as declined.
void check_borrowed(const Executable& executable, std::span<const Request> requests);
/// Likewise, for a call whose `first` executable, if it has one, has other requests.
void check_borrowed(std::string_view operation, const std::vector<std::string>* names,
                    const Executable* first, std::span<const Request> requests);

}  // namespace shardmesh
