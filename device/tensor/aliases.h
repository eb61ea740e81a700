#pragma once

#include <cstdint>
#include <functional>

#include "shardmesh/device/dtensor.h"

namespace shardmesh {

/// Edits the form of a component, given its number, and returns its new start in elements.
using Reform = std::function<std::int64_t(std::size_t, TensorForm&)>;

/// Another tensor in the same components' memory, on the same mesh. Unchecked.
DTensor alias(const DTensor& tensor, const Dims& shape, const Layout& layout,
              const Reform& reform = {});

/// The same bytes, as another dtype of the same size. Unchecked.
DTensor alias_as(const DTensor& tensor, DType dtype);

/// The order of a transposition, checked and with no negative entry.
Dims resolve_order(const Dims& shape, const Dims& order);

}  // namespace shardmesh
