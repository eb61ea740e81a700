#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardmesh/core/dtype.h"
#include "shardmesh/layout/layout.h"
#include "shardmesh/plan/placement.h"
#include "shardmesh/plan/region.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// One end of a Move.
struct Side {
  DType dtype;
  Layout layout;
  Placement placement;  ///< Of the layout's mesh.

  bool operator==(const Side&) const = default;
};

/// Which elements a Move takes where. It leaves the rest of the destination as it is.
struct Mapping {
  Dims shape;       ///< Of the destination.
  Regions regions;  ///< They name no element of the destination twice.
  /// A constant to write, in the destination's dtype. Then the source is the destination itself,
  /// and each region pairs elements with themselves.
  std::optional<Fill> fill;

  bool operator==(const Mapping&) const = default;
};

/// Elements to take from one tensor to another.
struct Move {
  Dims shape;  ///< Of the source.
  Side from;
  Side to;
  /// With none, the tensors have one shape, and every element keeps its index.
  std::optional<Mapping> mapping;

  const Dims& to_shape() const { return mapping ? mapping->shape : shape; }
  bool fills() const { return mapping && mapping->fill; }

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
#pragma GCC visibility pop
