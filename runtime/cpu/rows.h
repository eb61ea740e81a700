#pragma once

#include <cstdint>

#include "shardmesh/plan/box_op.h"

namespace shardmesh {

/// One row of a box op: `count` elements along its last dimension.
struct Row {
  const BoxOp& op;
  char* const* sources;
  char* const* destinations;
  std::int64_t count;
};

using RowFunction = void (*)(const Row&);

/// The loop for the rows of `op`. With `bypass_cache`, long copies are written straight to memory,
/// and `finish_rows` must follow on the same thread.
RowFunction choose_row_function(const BoxOp& op, bool bypass_cache);

void finish_rows();

}  // namespace shardmesh
