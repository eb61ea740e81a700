#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "shardmesh/device/options.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {

/// The queue of each GPU for one call.
class Queues {
 public:
  /// `memories` are those that the call touches. Throws InvalidArgument if the streams do not fit.
  Queues(std::string_view operation, const Streams& streams, const std::vector<Memory>& memories);

  /// Null for the host.
  const QueuePtr& operator[](Memory memory) const;
  const std::vector<std::pair<Memory, QueuePtr>>& gpus() const { return gpus_; }
  /// The number of one of them, if there is any.
  std::optional<int> any_gpu() const {
    return gpus_.empty() ? std::nullopt : std::optional(gpus_[0].first.ordinal);
  }
  bool capturing() const;

  /// Queues of the library's own that start after the work queued here so far.
  Queues fork() const;
  void join(const Queues& fork) const;
  /// Makes later work on each queue wait for the work so far on all.
  void meet() const;
  void mark() const;

  bool operator==(const Queues&) const = default;

 private:
  Queues() = default;

  std::vector<std::pair<Memory, QueuePtr>> gpus_;
};

}  // namespace shardmesh
