#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "shardmesh/device/dtensor.h"
#include "shardmesh/device/options.h"

namespace shardmesh {

/// Has the planner see a tensor's components otherwise than its own layout says.
struct Disguise {
  Layout layout;
  Placement placement;
  std::vector<std::int64_t> positions;  ///< By component.

  bool operator==(const Disguise&) const = default;
};

/// One tensor of a batch to move. It points at the caller's tensors.
struct Request {
  const DTensor* source;
  const DTensor* out;  ///< Null for a result to be allocated.
  Layout layout;
  DType dtype;
  std::optional<Disguise> from;
  std::optional<Disguise> to;
};

/// For results in new memory. Throws InvalidArgument, naming `operation`.
std::vector<Request> requests_for_layouts(std::string_view operation,
                                          std::span<const DTensor> sources,
                                          std::span<const Layout> layouts,
                                          std::optional<DType> dtype);
/// For results in the memory of `destinations`, which must fit and overlap nothing.
std::vector<Request> requests_for_destinations(std::string_view operation,
                                               std::span<const DTensor> sources,
                                               std::span<const DTensor> destinations,
                                               std::optional<DType> dtype);

}  // namespace shardmesh
