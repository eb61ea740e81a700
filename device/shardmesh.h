#pragma once

// The whole C++ interface for moving tensors. The free functions use `default_device()`; Device
// documents them.

#include "shardmesh/core/error.h"
#include "shardmesh/core/version.h"
#include "shardmesh/device/cluster.h"
#include "shardmesh/device/collective_ops.h"
#include "shardmesh/device/creation.h"
#include "shardmesh/device/device.h"
#include "shardmesh/device/halo.h"
#include "shardmesh/device/iterator.h"
#include "shardmesh/device/quantized.h"
#include "shardmesh/device/transfer.h"
#include "shardmesh/device/views.h"

#pragma GCC visibility push(default)
namespace shardmesh {

inline DTensor empty(const Dims& shape, DType dtype, const Layout& layout,
                     const Streams& streams = {}) {
  return default_device().empty(shape, dtype, layout, streams);
}

inline DTensor distribute(const Tensor& whole, const Layout& layout,
                          const RelayoutOptions& options = {}) {
  return default_device().distribute(whole, layout, options);
}

inline DTensor pack(const std::vector<Tensor>& components, const Layout& layout,
                    const std::optional<Dims>& shape = {}, std::optional<DType> dtype = {}) {
  return default_device().pack(components, layout, shape, dtype);
}

inline std::vector<Tensor> unpack(const DTensor& tensor) { return Device::unpack(tensor); }

inline DTensor relayout(const DTensor& tensor, const Layout& layout,
                        const RelayoutOptions& options = {}) {
  return default_device().relayout(tensor, layout, options);
}

inline std::vector<DTensor> relayout(std::span<const DTensor> tensors,
                                     std::span<const Layout> layouts,
                                     const RelayoutOptions& options = {}) {
  return default_device().relayout(tensors, layouts, options);
}

inline void relayout_into(const DTensor& tensor, const DTensor& out,
                          const RelayoutOptions& options = {}) {
  default_device().relayout_into(tensor, out, options);
}

inline Tensor gather(const DTensor& tensor) { return default_device().gather(tensor); }

inline DTensor relayout(const View& view, const Layout& layout,
                        const RelayoutOptions& options = {}) {
  return default_device().relayout(view, layout, options);
}

inline std::vector<DTensor> relayout(std::span<const View> views, std::span<const Layout> layouts,
                                     const RelayoutOptions& options = {}) {
  return default_device().relayout(views, layouts, options);
}

inline void relayout_into(const View& view, const View& out, const RelayoutOptions& options = {}) {
  default_device().relayout_into(view, out, options);
}

inline Tensor gather(const View& view) { return default_device().gather(view); }

inline void synchronize() { Device::synchronize(); }

}  // namespace shardmesh
#pragma GCC visibility pop
