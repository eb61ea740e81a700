#pragma once

#include <cstdint>
#include <span>

namespace shardmesh {

/// A Gloo process group, as a framework provides it.
class GlooGroup {
 public:
  struct Message {
    int rank;
    void* data;
    std::int64_t bytes;
  };

  virtual ~GlooGroup() = default;
  /// Blocks until all are done, for as long as that takes. Throws CommunicationError.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives) = 0;
  /// From another thread: makes `exchange` throw.
  virtual void cancel() = 0;
};

}  // namespace shardmesh
