#pragma once

#include <complex>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>

#include "shardmesh/core/dtype.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// One number of any kind, kept exactly. An immutable value, safe to share between threads.
class Number {
 public:
  using Pattern = Fill;

  // NOLINTBEGIN(google-explicit-constructor): literals convert.
  template <class Real, class = std::enable_if_t<std::is_arithmetic_v<Real>>>
  Number(Real value) {
    using Integer = std::conditional_t<std::is_signed_v<Real>, std::int64_t, std::uint64_t>;
    value_ = static_cast<std::conditional_t<std::is_integral_v<Real>, Integer, double>>(value);
  }
  Number(std::complex<double> value) : value_(value) {}
  // NOLINTEND(google-explicit-constructor)

  // These throw InvalidArgument, naming `what`, rather than lose anything but a float's last bits.

  double real(std::string_view what) const;
  __extension__ using Integer = __int128;
  Integer integer(std::string_view what) const;
  Pattern pattern(std::string_view what, DType dtype) const;

  std::string to_string() const;

 private:
  std::variant<std::int64_t, std::uint64_t, double, std::complex<double>> value_;
};

/// Whether an integer or boolean dtype can hold `value`.
bool holds(DType dtype, Number::Integer value);

}  // namespace shardmesh
#pragma GCC visibility pop
