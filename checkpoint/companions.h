#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "shardmesh/checkpoint/catalog.h"

/// A quantised weight is stored as *codes*, in float8 or integers, beside scales that are named
/// after it. This says what a cast does to such tensors. It throws InvalidArgument, naming
/// `operation`.
namespace shardmesh::checkpoint {

/// Which scale each code is multiplied by.
struct Scaling {
  const StoredTensor* scales;
  Dims block;  ///< By dimension of the codes; the last block may be short.
};

/// The codes that a tensor is a scale of; null if it is none.
const StoredTensor* codes_of(const Catalog& catalog, const StoredTensor& scale);
bool has_scales(const Catalog& catalog, const StoredTensor& codes);

/// As `cast_dtype`, but a scale keeps its own.
DType dtype_under(std::string_view operation, const Catalog& catalog, const StoredTensor& tensor,
                  std::optional<DType> wanted);

/// The shapes of all tensors but the scales that a cast to `wanted` multiplies into their codes.
std::map<std::string, Dims> shapes_under(std::string_view operation, const Catalog& catalog,
                                         std::optional<DType> wanted);

/// How to read a tensor as `dtype`; none if that is a plain copy or cast. It refuses to round a
/// scale, and to widen codes whose scales it cannot interpret.
std::optional<Scaling> find_scaling(std::string_view operation, const Catalog& catalog,
                                    const StoredTensor& tensor, DType dtype);

}  // namespace shardmesh::checkpoint
