#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "shardmesh/device/tensor/end.h"

namespace shardmesh {

/// One copy of a batch.
struct Request {
  End source;
  End out;        ///< With no tensors, for a result to be allocated.
  Layout layout;  ///< Of that result.
  DType dtype;
  /// Whether only this process's devices are written, so that no other process takes part.
  bool alone = false;

  bool allocates() const { return out.tensors.empty(); }
  bool has_quantized() const { return !source.quantized.empty() || !out.quantized.empty(); }
};

/// For results in new memory. Throws InvalidArgument, naming `operation`.
std::vector<Request> requests_for_layouts(std::string_view operation, std::span<const End> sources,
                                          std::span<const Layout> layouts,
                                          std::optional<DType> dtype);
/// For results in the memory of `destinations`, which must fit and overlap nothing.
std::vector<Request> requests_for_destinations(std::string_view operation,
                                               std::span<const End> sources,
                                               std::span<const End> destinations,
                                               std::optional<DType> dtype);

/// Throws InvalidArgument, naming `operation`, unless the two have one shape.
void check_same_shape(std::string_view operation, const End& source, const End& destination);

}  // namespace shardmesh
