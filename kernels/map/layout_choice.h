#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "shardmesh/device/device.h"
#include "shardmesh/kernels/rule.h"

namespace shardmesh::kernels {

/// What an operand brings to the choice.
struct Given {
  DType dtype;
  /// Where an input is, or where an output must end. None for a whole array, which every process
  /// has, and for an output that may lie anyhow.
  std::optional<Layout> layout;
  /// Whether the axes of a dimension that must be whole may go on to split another.
  bool may_turn = false;
};

/// Layouts under which each device can compute its share alone.
struct Choice {
  Mesh mesh;
  std::vector<Split> splits;  ///< By dimension of the signature.
  std::vector<Layout> inputs;
  std::vector<Layout> outputs;

  /// The extent of each dimension at a position.
  Dims local_extents(const Signature& signature, std::int64_t position) const;
};

/// Inputs that already agree stay where they are. Otherwise each dimension is whole, is split as
/// some operand has it, or takes an input's pending axes, whichever way on one of `meshes` moves
/// the fewest bytes between devices, counting the outputs' reductions. All processes choose alike.
Choice choose_layouts(std::string_view operation, const Signature& signature,
                      std::span<const Given> inputs, std::span<const Given> outputs,
                      std::span<const Mesh> meshes);

/// Whether two layouts put every element in the same place.
bool place_alike(const Layout& a, const Layout& b);

/// The inputs in their chosen layouts. Those already there are not copied; the rest move as one
/// batch.
std::vector<DTensor> place_inputs(Device& device,
                                  std::span<const std::variant<DTensor, Tensor>> inputs,
                                  const Choice& choice, const Streams& streams);

}  // namespace shardmesh::kernels
