#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "shardmesh/device/dtensor.h"
#include "shardmesh/device/options.h"
#include "shardmesh/kernels/call.h"
#include "shardmesh/kernels/shard.h"

#pragma GCC visibility push(default)
namespace shardmesh::kernels {

/// A kernel call for each local device, launched on that device's components of some DTensors.
/// Copies share one cache, and threads may share it.
class ShardedCall {
 public:
  /// The call for one device, or none to skip it. It is not asked about a device whose shards are
  /// all empty. Its answers are kept, so they must depend on the shard alone.
  using Build = std::function<std::optional<AnyCall>(const Shard&)>;

  /// Unless `strided`, a component that is not dense is refused, since most kernels would misread
  /// it.
  explicit ShardedCall(Build build, bool strided = false);
  /// One call for every device. Those whose last tensor is empty are skipped, and the others must
  /// have shards of equal shapes.
  explicit ShardedCall(AnyCall call);

  /// Queues the calls and does not wait. The tensors lie on one mesh of GPUs, and are the calls'
  /// buffers in order; any that is not read-only may be written. Throws InvalidArgument before any
  /// device's launch. It sends nothing, so processes need not call it together.
  void launch(std::span<const DTensor> tensors, const Streams& streams = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shardmesh::kernels
#pragma GCC visibility pop
