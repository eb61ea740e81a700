#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shardmesh/device/tensor.h"

namespace shardmesh {

/// The bytes that a strided array touches.
struct Footprint {
  /// `form` must outlive it, and have an element.
  Footprint(std::int64_t address, const TensorForm& form, std::int64_t element, bool written,
            std::size_t tag);

  Range bytes;  ///< From the lowest address to past the highest.
  const TensorForm* form;
  std::int64_t element;
  bool written;
  std::size_t tag;  ///< The caller's.
};

/// Also says yes to the rare array whose dimensions interleave without touching.
bool overlaps_itself(const TensorForm& form);

/// Calls `visit(written, other)`, until it returns true, for each pair that shares a byte and of
/// which one is written. It may include a pair whose strides are too intricate to tell. Returns
/// whether `visit` stopped it.
///
/// Rows, columns and blocks of one array take time in proportion to their number.
bool find_collision(std::vector<Footprint> footprints,
                    const std::function<bool(const Footprint&, const Footprint&)>& visit);

}  // namespace shardmesh
