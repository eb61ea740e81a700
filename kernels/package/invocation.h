#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "shardmesh/kernels/map/layout_choice.h"
#include "shardmesh/kernels/package.h"
#include "shardmesh/kernels/package/manifest.h"

namespace shardmesh::kernels {

/// A call's arguments, checked against a manifest, with all that follows from them.
struct Invocation {
  /// Throws InvalidArgument for a wrong name, dtype, shape or value.
  Invocation(const Manifest& manifest, const Inputs& given, const CallOptions& options);

  /// Of an input or, counting on, an output.
  const Signature::Operand& operand(std::size_t tensor) const {
    return tensor < inputs.size() ? signature.inputs[tensor]
                                  : signature.outputs[tensor - inputs.size()];
  }

  std::vector<std::variant<DTensor, Tensor>> inputs;
  std::vector<std::optional<DTensor>> destinations;  ///< By output.
  std::vector<Given> tensors;                        ///< The inputs, then the outputs.
  std::vector<DType> types;                          ///< By type variable.
  std::vector<Parameter> scalars;
  Signature signature;
  /// As on one device that holds everything; the slots that describe a GPU are unset.
  Scope scope;
};

}  // namespace shardmesh::kernels
