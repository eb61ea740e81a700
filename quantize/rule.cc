#include "shardmesh/quantize/rule.h"

namespace shardmesh::quantize {
namespace {

Formula formula_of(const QuantizedFormat& format) {
  switch (format.recipe) {
    case ScaleRecipe::kVllm:
      return format.block == kByChannel  ? Formula::kVllmChannel
             : format.block == kByTensor ? Formula::kVllmTensor
                                         : Formula::kVllmBlock;
    case ScaleRecipe::kTransformers:
      return Formula::kTransformers;
    case ScaleRecipe::kFloor:
      return Formula::kFloor;
    case ScaleRecipe::kCeil:
      return Formula::kCeil;
    case ScaleRecipe::kEven:
      return Formula::kEven;
    default:
      return Formula::kNvidia;
  }
}

}  // namespace

Rule rule_of(const QuantizedFormat& format) {
  return {formula_of(format), format.scale_dtype, format.packing() == 2, format.power_of_two,
          format.precision == DType::kBFloat16};
}

}  // namespace shardmesh::quantize
