#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "shardmesh/collectives/session.h"
#include "shardmesh/device/dtensor.h"
#include "shardmesh/device/exec/queues.h"

namespace shardmesh {

/// How to allocate a dense DTensor: one block in each memory, which its components there share.
class Recipe {
 public:
  Recipe(std::string_view operation, const Session& session, const Dims& shape, DType dtype,
         const Layout& layout);

  const std::shared_ptr<const DTensorForm>& form() const { return form_; }
  const std::vector<Memory>& memories() const { return memories_; }
  DTensor allocate(const std::shared_ptr<Allocator>& allocator, const Queues& queues) const;

 private:
  struct Place {
    std::size_t block;
    std::int64_t offset;
  };

  std::shared_ptr<const DTensorForm> form_;
  std::vector<Memory> memories_;
  std::vector<std::int64_t> block_bytes_;
  std::vector<Place> places_;
};

}  // namespace shardmesh
