#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardmesh/layout/layout.h"
#include "shardmesh/plan/move.h"

namespace shardmesh {

/// An array that is pieced together from some tensors' elements, and from constants: a view,
/// without its memory. Every element is in exactly one patch. An immutable value.
class Mosaic {
 public:
  struct Patch {
    Region region;  ///< From the tensor's elements to the mosaic's.
    std::size_t tensor = 0;
    std::optional<Fill> fill;  ///< Stands in for the tensor.

    bool operator==(const Patch&) const = default;
  };

  Mosaic(Dims shape, std::vector<Patch> patches);
  /// All of tensor 0, in order.
  static Mosaic whole(const Dims& shape);

  const Dims& shape() const { return shape_; }
  const std::vector<Patch>& patches() const { return patches_; }
  /// The patches of a mosaic whose elements `regions` take from this one's.
  std::vector<Patch> select(const Regions& regions) const;

  std::uint64_t hash() const { return hash_; }
  bool operator==(const Mosaic&) const = default;

 private:
  std::uint64_t hash_ = 0;
  Dims shape_;
  std::vector<Patch> patches_;
};

/// What a copy between two mosaics takes from one tensor, or from a constant, to another.
struct Passage {
  std::size_t from;
  std::size_t to;
  std::optional<Fill> fill;
  Regions regions;
};

/// For mosaics of one size; in the order of their tensors. It leaves out the constants of `to`.
std::vector<Passage> passages_between(const Mosaic& from, const Mosaic& to);

/// Regions from a tensor's elements to the offsets that they have in the component at `position`.
Regions component_regions(const Layout& layout, const Dims& shape, std::int64_t position,
                          const Dims& strides);

}  // namespace shardmesh
