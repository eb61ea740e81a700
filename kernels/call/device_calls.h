#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "shardmesh/device/dtensor.h"
#include "shardmesh/device/exec/queues.h"
#include "shardmesh/kernels/call.h"

namespace shardmesh::kernels {

/// A call on one local device.
struct DeviceCall {
  AnyCall call;
  std::size_t component;
  Memory memory;
  /// For each buffer of the call: the index of its tensor, and the bytes in that component.
  std::vector<std::pair<std::size_t, std::uint64_t>> buffers;
};

/// Checks all the calls, orders them after earlier uses of the tensors, and queues them. The first
/// `num_read` tensors, and any that are read-only, are only read.
void launch_all(std::span<const DeviceCall> calls, std::span<const DTensor> tensors,
                std::size_t num_read, const Queues& queues);

/// Whether a component's elements lie in row-major order with no gaps.
bool is_dense(const TensorForm& form);

/// The distinct memories of a tensor's components.
std::vector<Memory> memories_of(const DTensorForm& form);

}  // namespace shardmesh::kernels
