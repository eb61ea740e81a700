#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardmesh/device/device.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// A batch of relayouts into existing tensors, planned and bound once, to be run many times. It
/// keeps the tensors and its staging memory alive. Threads may share it; their runs take turns.
class Transfer {
 public:
  /// Each source is written to the destination of the same index, cast to its dtype. It sends
  /// nothing. Throws InvalidArgument, or OutOfMemory.
  Transfer(std::vector<DTensor> sources, std::vector<DTensor> destinations,
           const PlanOptions& options = {}, Device& device = default_device());
  /// The same for views. It is a template so that lists of DTensors in braces are not ambiguous.
  template <class = void>
  Transfer(std::vector<View> sources, std::vector<View> destinations,
           const PlanOptions& options = {}, Device& device = default_device())
      : Transfer(device, std::move(sources), std::move(destinations), options) {}
  Transfer(Transfer&&) noexcept;
  Transfer& operator=(Transfer&&) noexcept;
  ~Transfer();

  /// After the first, a run allocates nothing, unless data passes between one process's CPU and
  /// another's GPU. Among GPUs it can be captured in a CUDA graph after one ordinary run; the graph
  /// must not outlive the Transfer, and its replays skip the ranks' agreement check.
  void run(const Streams& streams = {});

  /// The staging memory that it holds in this process. Among processes that share a GPU, that is
  /// known only after the first run.
  std::int64_t scratch_bytes() const;

 private:
  struct State;

  Transfer(Device& device, std::vector<View> sources, std::vector<View> destinations,
           const PlanOptions& options);

  std::unique_ptr<State> state_;
};

}  // namespace shardmesh
#pragma GCC visibility pop
