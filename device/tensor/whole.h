#pragma once

#include <span>
#include <string_view>

#include "shardmesh/collectives/session.h"
#include "shardmesh/device/view.h"

/// How arrays that are not cut take part in moves.
namespace shardmesh {

/// An array as a tensor on the one device that has its memory.
DTensor on_own_device(std::string_view operation, const Session& session, const Tensor& array);

/// A mesh with the axis "client": one CPU of each process that holds a device of the tensors.
Mesh hosts_of(std::string_view operation, const Session& session, std::span<const DTensor> tensors);

}  // namespace shardmesh
