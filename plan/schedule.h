#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "shardmesh/plan/box_op.h"
#include "shardmesh/plan/cells.h"
#include "shardmesh/plan/plan.h"

namespace shardmesh {

/// The base of the round's staging memory. Components have the others.
inline constexpr std::int32_t kScratchBase = 0;

/// Contiguous bytes to or from another rank. Between two ranks, sends match receives in order.
struct Message {
  Rank peer;
  Address address;
  std::int64_t bytes;
};

/// One rank's call of a native collective.
struct CollectiveCall {
  CollectiveKind kind;
  std::vector<std::int32_t> group;  ///< Processes, in mesh order.
  std::int32_t root;                ///< An index into `group`.
  Address input;
  Address output;
  std::int64_t count;  ///< Elements in the smaller of the two.
  DType dtype;
  Reduction reduction;
};

/// Runs `ops`, which are independent of each other, and then exchanges.
struct Stage {
  std::vector<BoxOp> ops;
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::optional<CollectiveCall> collective;
};

using Round = std::vector<Stage>;

/// One rank's part of a Plan, for given strides: everything but the pointers.
struct Schedule {
  std::vector<Round> rounds;
  int lanes = 1;  ///< With 2, even and odd rounds stage in separate memory and may overlap.
  std::int64_t scratch_bytes = 0;
};

/// A local component: its base, and its strides in elements, or null if it is dense.
struct ComponentView {
  std::int32_t base;
  const Dims* strides;
};
using ComponentViews =
    std::function<ComponentView(std::size_t tensor, SideIndex side, std::int64_t position)>;

/// With no `views`, takes every component to be dense, and gives bases that mean nothing.
Schedule make_schedule(const Plan& plan, const Rank& rank, const ComponentViews& views = {});

}  // namespace shardmesh
