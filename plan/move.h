#pragma once

#include <cstdint>
#include <string>

#include "shardmesh/core/dtype.h"
#include "shardmesh/layout/layout.h"
#include "shardmesh/plan/placement.h"

namespace shardmesh {

/// One end of a Move.
struct Side {
  DType dtype;
  Layout layout;
  Placement placement;  ///< Of the layout's mesh.

  bool operator==(const Side&) const = default;
};

/// One tensor to take from one layout to another.
struct Move {
  Dims shape;
  Side from;
  Side to;

  /// Throws InvalidArgument, naming `operation`, if the shape, layouts and dtypes do not fit.
  void check(std::string_view operation) const;
  /// The dtype between ranks: a cast happens on the side that makes the message smaller.
  DType wire_dtype() const {
    return size_of(from.dtype) < size_of(to.dtype) ? from.dtype : to.dtype;
  }
  /// The same in every process.
  std::uint64_t hash() const;
  /// "float32 (8, 4) from x=2:[x,_] to x=2:[_,x]".
  std::string summary() const;

  bool operator==(const Move&) const = default;
};

}  // namespace shardmesh
