#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/device/dtensor.h"

/// Other ways to see a DTensor's memory. They copy and send nothing, and serve as sources or as
/// destinations. Negative dimensions count from the end. They throw InvalidArgument.
namespace shardmesh {

/// The fused parts of dimension `dim`, such as Q, K and V, each a tensor of its own. They are the
/// `segments` of its split or, where the dimension is whole, of the given `sizes`.
std::vector<DTensor> unfuse(const DTensor& tensor, std::int64_t dim, const Dims& sizes = {});

/// Dimension d of the result is dimension `order[d]` of `tensor`. No order means the reverse one.
DTensor transpose(const DTensor& tensor, const Dims& order = {});

}  // namespace shardmesh
