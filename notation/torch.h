#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/layout/layout.h"
#include "shardmesh/notation/context.h"

/// Layouts as PyTorch DTensor's placements. Everything here throws InvalidArgument, saying why,
/// for what the other side cannot express.
namespace shardmesh {

/// What one mesh axis does to a tensor.
struct TorchPlacement {
  enum class Kind : std::uint8_t { kReplicate, kShard, kPartial };

  Kind kind = Kind::kReplicate;
  std::int64_t dim = 0;                   ///< For kShard; negative counts from the end.
  std::int64_t split_factor = 1;          ///< For kShard; above 1 it is a `_StridedShard`.
  Reduction reduction = Reduction::kSum;  ///< For kPartial.

  bool operator==(const TorchPlacement&) const = default;
};

/// One placement for each mesh axis. Axes out of mesh order and equal segments become strided.
std::vector<TorchPlacement> to_torch(const Layout& layout, const NotationContext& context = {});

/// The layout on the context's mesh.
Layout from_torch(const std::vector<TorchPlacement>& placements, const NotationContext& context);

/// Reads "fully_shard" or "distribute_tensor".
StridedOrder parse_strided_order(std::string_view text);

/// PyTorch's name, which for kProd is "product".
std::string_view torch_name(Reduction reduction);
Reduction parse_torch_reduction(std::string_view text);

/// As PyTorch prints them: "(Shard(dim=0), Replicate())".
std::string to_string(const std::vector<TorchPlacement>& placements);

/// Reads placements in their long or short spelling ("S(0)R"), alone, after a DeviceMesh's repr,
/// or within a DTensor's repr or either printout of a DTensorSpec.
Layout parse_torch(std::string_view text, const NotationContext& context);
/// Nothing if `parse_torch` would find the text malformed.
Stated stated_in_torch(std::string_view text);

/// Reads a DeviceMesh's repr. Unnamed axes become "dim0", "dim1" and so on.
Mesh parse_torch_mesh(std::string_view text);

}  // namespace shardmesh
