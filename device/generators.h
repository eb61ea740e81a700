#pragma once

#include <string_view>
#include <vector>

#include "shardmesh/device/creation.h"
#include "shardmesh/generate/generate.h"

/// Turns the arguments of the creation functions into those of `generate`. The first three throw
/// InvalidArgument.
namespace shardmesh {

Generator constant(std::string_view operation, const Number& value, DType dtype);
Generator uniform(const Uniform& distribution, DType dtype);
Generator normal(const Normal& distribution, DType dtype);

/// Appends boxes that cover a dense component, which holds `ranges` of a tensor of `shape` and is
/// not empty.
void append_boxes(const Tensor& component, const Dims& shape, const ShardRanges& ranges,
                  std::vector<GeneratedBox>& boxes);

}  // namespace shardmesh
