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

/// Appends boxes that cover one component, which is dense.
void append_boxes(const DTensor& tensor, std::size_t index, std::vector<GeneratedBox>& boxes);

}  // namespace shardmesh
