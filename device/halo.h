#pragma once

#include <vector>

#include "shardmesh/device/transfer.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// A tensor whose components each have a *rim*: a copy of the elements around them, as a stencil
/// needs. Threads may share it; their exchanges take turns.
class Halo {
 public:
  /// Allocates zeros, and plans the exchange; it sends nothing. `widths` has the rim's on either
  /// side, for each dimension. A dimension that is not `periodic` is open, and by default all are.
  /// Each piece of the layout must be one range. Throws InvalidArgument, or OutOfMemory.
  Halo(const Dims& shape, DType dtype, const Layout& layout, const Dims& widths,
       const std::vector<bool>& periodic = {}, const Streams& streams = {},
       Device& device = default_device());

  /// The tensor itself, in the middle of the components.
  const DTensor& interior() const { return interior_; }
  /// Dense, with their rims, in the order of the mesh's local devices.
  std::vector<Tensor> components() const { return Device::unpack(padded_); }

  /// Fills the rims from the interior, corners too. What lies beyond an open edge stays as it is.
  /// It runs as a Transfer does.
  void exchange(const Streams& streams = {}) { transfer_.run(streams); }

 private:
  struct Geometry;

  Halo(const Geometry& geometry, DType dtype, const Streams& streams, Device& device);

  DTensor padded_;  // The components with their rims, end to end.
  DTensor interior_;
  Transfer transfer_;
};

}  // namespace shardmesh
#pragma GCC visibility pop
