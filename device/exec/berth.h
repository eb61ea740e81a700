#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "shardmesh/collectives/session.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {

/// A host buffer that GPUs' queued work reads or writes. It is never reused or given back while
/// they may. The session must outlive it, and so must the streams until it is sealed.
class Berth {
 public:
  /// It is pinned if there is a `gpu`, which is any that the process uses.
  Berth(const Session& session, std::optional<int> gpu) : session_(session), gpu_(gpu) {}
  Berth(const Berth&) = delete;
  Berth& operator=(const Berth&) = delete;
  ~Berth();

  /// Waits for the work so far, and returns room for at least `bytes`, with any content.
  char* reserve(std::int64_t bytes);
  /// Call before queueing work on the room.
  void use(const QueuePtr& queue);
  /// Notes that no more such work follows, so that `wait` need not wait for later work.
  void seal();
  void wait();

 private:
  const Session& session_;
  std::optional<int> gpu_;
  std::shared_ptr<char> buffer_;
  std::int64_t capacity_ = 0;
  std::vector<QueuePtr> unsealed_;
  std::vector<std::unique_ptr<Marker>> markers_;
};

}  // namespace shardmesh
