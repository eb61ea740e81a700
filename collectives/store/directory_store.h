#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "shardmesh/collectives/store.h"

namespace shardmesh {

/// A directory store that the last of its processes removes. All must make theirs before any drops
/// it.
std::shared_ptr<Store> make_passing_directory_store(const std::string& directory,
                                                    std::int32_t process);

}  // namespace shardmesh
