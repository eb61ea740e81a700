#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/quantize/blocks.h"

/// A quantised weight is stored as *codes*, in float8 or integers, beside scales that are named
/// after it. This says what a cast does to such tensors. It throws InvalidArgument, naming
/// `operation`.
namespace shardmesh::checkpoint {

// What follows a weight's name.
inline constexpr std::string_view kBlockScaleSuffix = "_scale_inv";
inline constexpr std::string_view kScaleSuffix = "_scale";
inline constexpr std::string_view kGlobalScaleSuffix = "_scale_2";
inline constexpr std::string_view kGlobalDivisorSuffix = "_global_scale";
/// Where the shapes do not tell the blocks: their edges along the rows, and then along the columns,
/// each from 0 to the size.
inline constexpr std::string_view kEdgesSuffix = "_scale_edges";

/// Which scale each code is multiplied by.
struct Scaling {
  Dims shape;  ///< Of the values.
  int packing;
  std::vector<quantize::Ruler> blocks;  ///< By dimension.
  const StoredTensor* scales;
  const StoredTensor* global;  ///< Null, unless the codes are NVFP4. It has one for each matrix.
  bool global_divides;
};

/// How a tensor is read.
struct Reading {
  const StoredTensor* stored;
  DType dtype;
  std::optional<Scaling> scaling;  ///< None for a plain copy or cast.

  const Dims& shape() const { return scaling ? scaling->shape : stored->shape; }
};

/// The tensor of that name, or else the packed codes of a weight of that name. Null if neither is
/// there.
const StoredTensor* find_stored(const Catalog& catalog, const std::string& name);
/// The codes that a tensor is a scale of; null if it is none.
const StoredTensor* codes_of(const Catalog& catalog, const StoredTensor& scale);
/// All that dequantising the codes spends; empty if they have no scales.
std::vector<const StoredTensor*> scales_of(const Catalog& catalog, const StoredTensor& codes);

/// As `cast_dtype`, but a scale keeps its own, and codes that have scales are widened.
DType dtype_under(std::string_view operation, const Catalog& catalog, const StoredTensor& tensor,
                  std::optional<DType> wanted);
/// The tensors that there are after a cast to `wanted`, which multiplies scales into their codes.
std::map<std::string, Dims> shapes_under(std::string_view operation, const Catalog& catalog,
                                         std::optional<DType> wanted);

/// For a name that `find_stored` finds. It refuses to round a scale, and to widen codes whose
/// scales it cannot interpret.
Reading reading_as(std::string_view operation, const Catalog& catalog, const std::string& name,
                   DType dtype);
/// Likewise, in the dtype that a cast to `wanted` gives it.
Reading reading_under(std::string_view operation, const Catalog& catalog, const std::string& name,
                      std::optional<DType> wanted);

/// The blocks that a reader would take scales of this shape to have, with nothing else to go by.
std::optional<std::vector<quantize::Ruler>> implied_blocks(const Dims& shape, const Dims& scales,
                                                           const QuantizedFormat& format);

}  // namespace shardmesh::checkpoint
