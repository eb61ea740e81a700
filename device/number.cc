#include "shardmesh/device/number.h"

#include <cmath>
#include <limits>

#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/scalar.h"

namespace shardmesh {

bool holds(DType dtype, Number::Integer value) {
  bool result = dtype == DType::kBool && (value == 0 || value == 1);
  visit_dtype(dtype, [&](auto element) {
    using Limits = std::numeric_limits<decltype(element)>;
    if constexpr (Limits::is_integer) result = value >= Limits::min() && value <= Limits::max();
  });
  return result;
}

double Number::real(std::string_view what) const {
  const auto value = std::visit([](auto v) { return std::complex<double>(v); }, value_);
  if (value.imag() != 0)
    fail("{} is {}, which is not real; drop the imaginary part", what, to_string());
  return value.real();
}

Number::Integer Number::integer(std::string_view what) const {
  if (const auto* value = std::get_if<std::int64_t>(&value_)) return *value;
  if (const auto* value = std::get_if<std::uint64_t>(&value_)) return *value;
  const double value = real(what);
  if (value != std::floor(value) || std::abs(value) > 0x1p64) {
    fail("{} is {}, which is no 64-bit integer; round it, or use a float dtype", what, to_string());
  }
  return static_cast<Integer>(value);
}

Number::Pattern Number::pattern(std::string_view what, DType dtype) const {
  const auto refuse = [&] {
    fail("{} is {}, which {} cannot hold; use a wider dtype", what, to_string(), name(dtype));
  };
  const auto rounded = [&](auto element, double value) {
    element = narrow<decltype(element)>(value);
    const double kept = widen(element);
    if (std::isfinite(kept) != std::isfinite(value) || std::isnan(kept) != std::isnan(value)) {
      refuse();
    }
    return element;
  };
  Pattern bytes{};
  if (is_opaque(dtype)) {
    if (dtype != DType::kFloat8E8M0FNU && real(what) == 0) return bytes;
    fail("{} is {}, but {} is only moved, and {}; pack an array of it instead", what, to_string(),
         name(dtype), dtype == DType::kFloat8E8M0FNU ? "has no zero" : "can be filled only with 0");
  }
  visit_dtype(dtype, [&](auto element) {
    using Element = decltype(element);
    if constexpr (kIsFloat<Element>) {
      element = rounded(element, real(what));
    } else if constexpr (std::is_integral_v<Element> || std::is_same_v<Element, Boolean>) {
      using Stored = std::conditional_t<std::is_integral_v<Element>, Element, std::uint8_t>;
      if (!holds(dtype, integer(what))) refuse();
      element = Element{static_cast<Stored>(integer(what))};
    } else {
      const auto value = std::visit([](auto v) { return std::complex<double>(v); }, value_);
      element = {rounded(element.real, value.real()), rounded(element.imag, value.imag())};
    }
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(element)) {
      std::memcpy(&bytes[at], &element, sizeof(element));
    }
  });
  return bytes;
}

std::string Number::to_string() const {
  return std::visit(
      [](auto value) {
        if constexpr (std::is_arithmetic_v<decltype(value)>) {
          return fmt::format("{}", value);
        } else {
          return fmt::format("({}{:+}j)", value.real(), value.imag());
        }
      },
      value_);
}

}  // namespace shardmesh
