#pragma once

#include "shardmesh/plan/schedule.h"

namespace shardmesh {

/// Turns a rank's routes into ops and messages, with every round staging from offset 0.
Schedule lower_routes(const Plan& plan, const Rank& rank, const ComponentViews& views,
                      const Reach& reach);

}  // namespace shardmesh
