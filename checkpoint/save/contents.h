#pragma once

#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/checkpoint.h"

namespace shardmesh::checkpoint {

/// What one process was asked to save.
struct Contents {
  /// Throws InvalidArgument.
  Contents(std::string_view operation, const State& state);

  std::vector<Mesh> meshes() const;
  /// The views as whole tensors in their `stored_layout`, with a Quantized as its planes. Where
  /// that takes a copy, the processes of its meshes must all call this.
  NamedTensors to_tensors(std::string_view operation, const Streams& streams, Device& device) const;

  NamedViews views;
  std::vector<StoredValue> values;
};

}  // namespace shardmesh::checkpoint
