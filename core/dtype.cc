#include "shardmesh/core/dtype.h"

#include <array>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

constexpr std::array<std::string_view, kNumDTypes> kNames = {"bool",
                                                             "int8",
                                                             "int16",
                                                             "int32",
                                                             "int64",
                                                             "uint8",
                                                             "uint16",
                                                             "uint32",
                                                             "uint64",
                                                             "float8_e4m3fn",
                                                             "float8_e5m2",
                                                             "float16",
                                                             "bfloat16",
                                                             "float32",
                                                             "float64",
                                                             "complex64",
                                                             "complex128",
                                                             "float8_e8m0fnu",
                                                             "float8_e4m3fnuz",
                                                             "float8_e5m2fnuz",
                                                             "float4_e2m1fn_x2"};
constexpr std::array<std::int8_t, kNumDTypes> kSizes = {1, 1, 2, 4, 8, 1,  2, 4, 8, 1, 1,
                                                        2, 2, 4, 8, 8, 16, 1, 1, 1, 1};
constexpr std::array<std::string_view, 5> kReductions = {"sum", "avg", "min", "max", "prod"};

}  // namespace

std::string_view name(DType dtype) { return kNames.at(static_cast<std::size_t>(dtype)); }

std::string_view name(Reduction reduction) {
  return kReductions.at(static_cast<std::size_t>(reduction));
}

DType parse_dtype(std::string_view text) {
  return static_cast<DType>(choose("dtype", text, kNames));
}

Reduction parse_reduction(std::string_view text) {
  return static_cast<Reduction>(choose("reduction", text, kReductions));
}

std::int64_t size_of(DType dtype) { return kSizes.at(static_cast<std::size_t>(dtype)); }

void check_reducible(std::string_view operation, DType dtype, Reduction reduction) {
  if (is_opaque(dtype)) {
    fail("{}: {} is only moved, so it has no '{}'; use a wider floating-point dtype", operation,
         name(dtype), name(reduction));
  }
  if (reduction == Reduction::kAvg && !is_float(dtype) && !is_complex(dtype)) {
    fail("{}: 'avg' of {} would not be exact; use 'sum', or a floating-point dtype", operation,
         name(dtype));
  }
  if ((reduction == Reduction::kMin || reduction == Reduction::kMax) && is_complex(dtype)) {
    fail("{}: {} values have no order, so '{}' has no meaning; use a real dtype", operation,
         name(dtype), name(reduction));
  }
}

void check_castable(std::string_view operation, DType from, DType to) {
  if (from != to && (is_opaque(from) || is_opaque(to))) {
    fail("{}: cannot cast {} to {}; {} is only moved, so convert the components first", operation,
         name(from), name(to), name(is_opaque(from) ? from : to));
  }
  if (from != to && !(is_float(from) && is_float(to))) {
    fail(
        "{}: cannot cast {} to {}; casts are between real floating-point dtypes, so convert the "
        "components first",
        operation, name(from), name(to));
  }
}

}  // namespace shardmesh
