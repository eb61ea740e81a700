#pragma once

// A quantised tensor is stored as two or three ordinary ones, its *planes*: the codes, the scales,
// and for nvfp4 the global scale. Each device holds the scales of its own codes.

#include <optional>
#include <string_view>

#include "shardmesh/layout/layout.h"
#include "shardmesh/quantize/format.h"

namespace shardmesh::quantize {

struct PlaneLayouts {
  Layout codes;
  Layout scales;
  Layout global_scale;
};

/// The `segments` of the layout's last two dimensions.
FusedParts fused_parts_of(const Layout& layout, std::size_t rank);

/// For values of `shape` in `layout`. Throws InvalidArgument, naming `operation` and the `block=`
/// to use, if the layout cuts a block whose scale the devices cannot share.
PlaneLayouts plane_layouts(std::string_view operation, const Dims& shape, const Layout& layout,
                           const QuantizedFormat& format);

/// The layout of the values whose codes have this one.
Layout layout_of_values(const Dims& shape, const Layout& codes, const QuantizedFormat& format);

/// A tensor of scales that somebody else made.
struct GivenScales {
  std::string_view noun;
  const Dims& shape;
  const Layout& layout;
};

/// Throws InvalidArgument, naming `operation`, unless there is one scale for each block, give or
/// take dimensions of size 1, and every device has those of its values.
void check_scales(std::string_view operation, const Dims& shape, const Layout& layout,
                  const BlockShape& block, const FusedParts& parts, const GivenScales& scales);

}  // namespace shardmesh::quantize
