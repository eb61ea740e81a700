#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "shardmesh/plan/mosaic.h"

namespace shardmesh {

/// One end of a copy, as the planner sees it.
struct BoundEnd {
  struct Tensor {
    Dims shape;
    Side side;
  };

  std::vector<Tensor> tensors;
  const Mosaic* mosaic = nullptr;  ///< Null for all of one tensor.
};

/// A move, and which tensors it joins. A fill's `from` is its `to`, of the destination.
struct Leg {
  Move move;
  std::size_t from;
  std::size_t to;
};

/// The moves that copy one end to another of its shape: one for each pair of tensors that exchange
/// elements, and at least one. Throws InvalidArgument, naming `operation`.
std::vector<Leg> legs_between(std::string_view operation, BoundEnd from, BoundEnd to);

/// The elements that a move writes at some positions of its destination, together.
std::int64_t elements_written(const Move& move, const std::vector<std::int64_t>& positions);

}  // namespace shardmesh
