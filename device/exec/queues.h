#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "shardmesh/device/options.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {

class Session;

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

  /// Calls `work(second)`. If they `overlap`, those are queues of the library's own, which start
  /// after the work here so far, and which later work here waits for. Otherwise they are these.
  template <class Work>
  void with_second_lane(bool overlap, Work work) const {
    if (!overlap) return work(*this);
    const Queues second = fork();
    try {
      work(second);
    } catch (...) {
      join(second);
      throw;
    }
    join(second);
  }
  /// Makes later work on each queue wait for the work so far on all.
  void meet() const;
  void mark() const;
  /// Has the host wait for the work before the last `mark`, within the session's timeout.
  void await_mark(const Session& session) const;

  bool operator==(const Queues&) const = default;

 private:
  Queues() = default;
  Queues fork() const;
  void join(const Queues& fork) const;

  std::vector<std::pair<Memory, QueuePtr>> gpus_;
};

}  // namespace shardmesh
