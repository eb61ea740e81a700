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

/// Part of a box that a direct peer takes from this rank's components, with no staging.
struct Offer {
  std::int32_t peer;  ///< A process.
  Dims extent;
  Range part;                  ///< Of the box's elements, in row-major order.
  std::vector<Operand> views;  ///< Several if this rank holds several operands of one reduction.
  DType dtype;
  DType wire;             ///< As the peer reads them.
  std::int64_t operands;  ///< The number of sources of the peer's op.
};

/// Part of an op, some of whose sources are offers. Between two ranks, they match in order.
struct Intake {
  static constexpr std::int32_t kLocal = -1;

  BoxOp op;  ///< Over the whole box. A source that is an offer has dense strides and no address.
  Range part;
  std::vector<std::int32_t> peers;  ///< By source: a process, or kLocal.
};

/// Runs `ops` and `intakes`, which are independent of each other, while the direct peers take the
/// `offers`; and then exchanges messages.
struct Stage {
  std::vector<BoxOp> ops;
  std::vector<Offer> offers;
  std::vector<Intake> intakes;
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::optional<CollectiveCall> collective;

  bool empty() const {
    return ops.empty() && offers.empty() && intakes.empty() && sends.empty() && receives.empty() &&
           !collective;
  }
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

/// What a rank's links let it do. Its messages to the other peers match theirs whatever this says.
struct Reach {
  /// Whether boxes pass to and from a peer as offers. Both must say the same; null means never.
  std::function<bool(const Rank& peer)> is_direct;
  /// Bases from this one on are other processes' memory, which no message starts or ends in.
  std::int32_t first_foreign_base = INT32_MAX;
};

/// With no `views`, takes every component to be dense, and gives bases that mean nothing.
Schedule make_schedule(const Plan& plan, const Rank& rank, const ComponentViews& views = {},
                       const Reach& reach = {});

}  // namespace shardmesh
