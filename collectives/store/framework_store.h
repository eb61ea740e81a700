#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "shardmesh/collectives/gloo/gloo_group.h"
#include "shardmesh/collectives/store.h"

namespace shardmesh {

/// A store that an interpreter provides, as torch.distributed's is. Its calls may wait for a lock
/// that the program holds, so only start-up uses them.
class FrameworkStore : public Store {
 public:
  /// What serves once the processes have met: where possible, a way to the same place that needs no
  /// interpreter. It may block.
  virtual std::shared_ptr<Store> after_meeting(std::uint64_t session, std::int32_t process) = 0;

  virtual bool has_gloo() const = 0;
  /// Blocks until all `size` ranks have called it with this `name`. Throws CommunicationError.
  virtual std::shared_ptr<GlooGroup> connect(const std::string& name, int rank, int size,
                                             double timeout) = 0;
};

}  // namespace shardmesh
