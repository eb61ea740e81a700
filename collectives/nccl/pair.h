#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "shardmesh/runtime/backend.h"

namespace shardmesh::nccl {

/// A communicator of one sender and one receiver, which belongs to no session. It connects in the
/// background, and is aborted there when it is dropped, so either end may drop it at any time.
class Pair {
 public:
  /// Called throughout a wait. It throws to end the wait, and the pair is then aborted.
  using Patience = std::function<void()>;

  virtual ~Pair() = default;

  /// Does not wait. Throws CommunicationError if connecting has failed.
  virtual bool is_connected() const = 0;
  /// Once it is connected: sends or receives, after the work on `queue`, and returns when `data` is
  /// free again. The pair keeps `data` alive for as long as NCCL may touch it. Throws
  /// CommunicationError.
  virtual void pass(const std::shared_ptr<char>& data, std::int64_t bytes, const QueuePtr& queue,
                    const Patience& patience) = 0;
};

/// Both ends give the same `unique_id()`.
std::unique_ptr<Pair> make_pair(int gpu, const std::string& id, bool sends);

}  // namespace shardmesh::nccl
