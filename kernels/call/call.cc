#include "shardmesh/kernels/call.h"

#include <utility>

#include "shardmesh/core/fail.h"
#include "shardmesh/kernels/call/digest.h"

namespace shardmesh::kernels {
namespace {

[[noreturn]] void refuse_dtype(std::string_view dtype, std::string_view kind,
                               std::string_view choices) {
  fail("create_scalar_parameter: unknown dtype: {}; for {}, use {}", dtype, kind, choices);
}

template <class To, class From>
Parameter narrow(From value, std::string_view dtype) {
  if (!std::in_range<To>(value)) {
    fail("create_scalar_parameter: {} does not fit in {}; use a type that holds it", value, dtype);
  }
  return static_cast<To>(value);
}

struct ToParameter {
  std::string_view dtype;

  Parameter operator()(bool value) const {
    if (dtype != "i1" && dtype != "B") refuse_dtype(dtype, "a bool", "i1 or B");
    return value;
  }
  Parameter operator()(double value) const {
    if (dtype == "fp32") return static_cast<float>(value);
    if (dtype != "fp64") refuse_dtype(dtype, "a float", "fp32 or fp64");
    return value;
  }
  template <class Integer>
  Parameter operator()(Integer value) const {
    if (dtype == "i32") return narrow<std::int32_t>(value, dtype);
    if (dtype == "u32") return narrow<std::uint32_t>(value, dtype);
    if (dtype == "i64") return narrow<std::int64_t>(value, dtype);
    if (dtype != "u64") refuse_dtype(dtype, "an integer", "i32, u32, i64 or u64");
    return narrow<std::uint64_t>(value, dtype);
  }
};

}  // namespace

Code::Code(Fields fields) {
  std::string digest = sha256(fmt::format("{}{}{}{}", sha256(fields.entry), sha256(fields.ptx),
                                          sha256(fields.cubin), fields.compute_capability));
  data_ = std::make_shared<const Data>(Data{std::move(fields), std::move(digest)});
}

Parameter scalar_parameter(Number value, std::string_view dtype) {
  return std::visit(ToParameter{dtype}, value);
}

}  // namespace shardmesh::kernels
