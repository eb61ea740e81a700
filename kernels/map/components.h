#pragma once

#include "shardmesh/device/device.h"

/// Work on single components. No other process hears of it, so each may do as its own need.
namespace shardmesh::kernels {

/// Between views of one shape and dtype, in one memory.
void copy_component(const Tensor& from, const Tensor& to, const Streams& streams);

/// Writes the value that leaves any other unchanged under `reduction`.
void fill_identity(Device& device, const Tensor& to, Reduction reduction, const Streams& streams);

/// A new, dense tensor of that value.
Tensor identity_tensor(Device& device, const Dims& shape, DType dtype, Memory memory,
                       Reduction reduction);

}  // namespace shardmesh::kernels
