#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "shardmesh/plan/box_op.h"

/// One process launches a pool's ops, but some memory cannot be mapped there. Its owner copies it
/// through a *window*, a small buffer that can be, and the ops run in as many passes as that takes.
namespace shardmesh {

struct Windows {
  struct Window {
    std::int32_t base;
    std::int64_t bytes;
  };
  struct Hidden {
    std::int32_t owner;
    std::int32_t base;  ///< As the owner numbers it.
  };

  std::map<std::int32_t, Window> by_owner;
  std::map<std::int32_t, Hidden> hidden;  ///< By the launcher's base.
};

/// An owner's copies around one pass, with its own bases. Base 0 is its window.
struct Duty {
  std::vector<BoxOp> before;
  std::vector<BoxOp> after;
};

struct Pass {
  std::vector<BoxOp> ops;
  std::map<std::int32_t, Duty> duties;  ///< By owner.
};

/// Passes that together do what `ops` do, and whose own ops touch no hidden base.
std::vector<Pass> cut_into_passes(std::vector<BoxOp> ops, const Windows& windows);

}  // namespace shardmesh
