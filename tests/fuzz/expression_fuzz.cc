// The input is an expression of a kernel package's manifest.

#include <optional>

#include "shardmesh/core/error.h"
#include "shardmesh/kernels/package/expression.h"
#include "shardmesh/tests/fuzz/fuzz.h"

namespace shardmesh::kernels {
namespace {

std::optional<std::int64_t> value_of(std::string_view text) {
  static const Symbols symbols = {{"h", {Symbol::kDimension, 0}},
                                  {"T", {Symbol::kType, 3, {"float16", "float32"}}},
                                  {"low", {Symbol::kInteger, 5}},
                                  {"x", {Symbol::kTensor, 0}}};
  try {
    return Expression("fuzz", text, symbols)({{5, INT64_MAX, 15, 1, 4, INT64_MIN}, {{2, 1, 5}}});
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

}  // namespace
}  // namespace shardmesh::kernels

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardmesh;  // NOLINT(google-build-using-namespace)
  const std::string text(fuzz::as_text(data, size));
  const std::optional<std::int64_t> value = kernels::value_of(text);
  if (value && size < 500) {
    fuzz::require(kernels::value_of("( " + text + ")*1") == value, "parentheses change nothing");
  }
  return 0;
}
