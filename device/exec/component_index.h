#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/world.h"
#include "shardmesh/plan/schedule.h"

namespace shardmesh {

/// Finds the components of a batch by tensor, side and position, and numbers their bases from 1.
/// It points into their forms.
class ComponentIndex {
 public:
  /// Takes each tensor's source and then its destination. Checks that each component is where the
  /// side's placement has it.
  void add(std::string_view operation, const World& world, const DTensorForm& form,
           const Side& side, const std::optional<Disguise>& disguise);

  std::size_t size() const { return entries_.size(); }
  ComponentView operator()(std::size_t tensor, SideIndex side, std::int64_t position) const;

 private:
  struct Entry {
    std::int64_t position;
    ComponentView view;
  };
  std::vector<Entry> entries_;
  std::vector<std::size_t> starts_;
};

}  // namespace shardmesh
