#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "shardmesh/collectives/store.h"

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

/// A store through which Gloo can connect, as torch.distributed's is.
class GlooStore : public Store {
 public:
  /// Blocks until all `size` ranks have called it with this `name`. Throws CommunicationError.
  virtual std::shared_ptr<GlooGroup> connect(const std::string& name, int rank, int size,
                                             double timeout) = 0;
};

}  // namespace shardmesh
