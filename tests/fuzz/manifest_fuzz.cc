// The input is a kernel package's manifest.json.

#include <array>

#include "shardmesh/core/error.h"
#include "shardmesh/kernels/package/invocation.h"
#include "shardmesh/tests/fuzz/fuzz.h"

namespace shardmesh::kernels {
namespace {

/// Calls it with every extent 2, and evaluates all that a launch would.
void call(const Manifest& manifest) {
  static std::array<char, 16> element;
  Inputs inputs;
  for (std::size_t t = 0; t < manifest.num_inputs(); ++t) {
    const std::size_t rank = manifest.rule.inputs()[t].dims.size();
    const DType dtype = manifest.types.at(manifest.tensors[t].type).choices.at(0);
    inputs.emplace(manifest.tensors[t].name,
                   Tensor(element.data(), dtype, {Dims(rank, 2), Dims(rank, 0)}));
  }
  const Invocation invocation(manifest, inputs, {});
  fuzz::require(invocation.scope.shapes.size() == manifest.tensors.size(), "all have shapes");
  Scope scope = invocation.scope;
  for (const Manifest::Variant& variant : manifest.variants) {
    variant.when(scope);
    for (const auto& constant : variant.constants)
      scope.slots.at(constant.slot) = constant.value(scope);
    for (const Expression& extent : variant.grid) extent(scope);
    for (const Manifest::Argument& argument : variant.arguments) argument.value(scope);
  }
}

}  // namespace
}  // namespace shardmesh::kernels

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardmesh;  // NOLINT(google-build-using-namespace)
  try {
    kernels::call(kernels::Manifest::parse(fuzz::as_text(data, size)));
  } catch (const InvalidArgument&) {
    return 0;
  }
  return 0;
}
