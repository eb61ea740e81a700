#pragma once

#include <string>

#include "shardmesh/notation/context.h"

namespace shardmesh {

/// Finds the layout or mesh in something that a program printed, and writes it in a notation that
/// the readers know. Any other text comes back as it is. It sets what else was `stated`.
///
///     %p = f32[4,8] parameter(0), sharding={replicated}    sharding={replicated}
///     <DTensor float32 (8,) as x=2:[x]>                    x=2:[x]
///     float32[8@(x,y),4]                                   [x*y,_]
///     GSPMDSharding({replicated}, memory_kind=device)      {replicated}
///     [('x', 'y'), None]                                   [x*y,_]
///     OrderedDict([('x', 2), ('y', 4)])                    x=2,y=4
std::string from_printout(std::string text, Stated& stated);

}  // namespace shardmesh
