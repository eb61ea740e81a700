#include "shardmesh/device/generators.h"

#include <algorithm>
#include <cmath>

#include "shardmesh/core/fail.h"
#include "shardmesh/plan/mosaic.h"
#include "shardmesh/runtime/scalar.h"

namespace shardmesh {
namespace {

/// The next value of a float type, upwards or downwards.
template <class Float>
Float neighbour(Float value, bool up) {
  if constexpr (kIsSmallFloat<Float>) {
    using Bits = decltype(value.bits);
    const float wide = value.widen();
    if (wide == 0) return {static_cast<Bits>(Float::from(up ? 0.0F : -0.0F).bits + 1)};
    return {static_cast<Bits>((wide > 0) == up ? value.bits + 1 : value.bits - 1)};
  } else {
    return std::nextafter(value, static_cast<Float>(up ? INFINITY : -INFINITY));
  }
}

void set_float_bounds(const Uniform& distribution, Generator& generator) {
  const double low = distribution.low.real("random_uniform: low");
  const double high = distribution.high.real("random_uniform: high");
  bool finite = false;
  visit_float(generator.dtype, [&](auto element) {
    using Float = decltype(element);
    const auto least = narrow<Float>(low);
    const auto most = narrow<Float>(high);
    finite = std::isfinite(widen(least)) && std::isfinite(widen(most)) &&
             std::isfinite(static_cast<Wide<Float>>(high - low));
    generator.least = widen(widen(least) < low ? neighbour(least, true) : least);
    generator.most = widen(widen(most) < high ? most : neighbour(most, false));
  });
  if (!finite) {
    fail("random_uniform: [{}, {}) overflows {}; use a narrower range or a wider dtype", low, high,
         name(generator.dtype));
  }
  if (!(generator.least <= generator.most)) {
    fail("random_uniform: no {} lies in [{}, {}); raise high", name(generator.dtype), low, high);
  }
  generator.offset = low;
  generator.scale = high - low;
}

void set_integer_bounds(const Uniform& distribution, Generator& generator) {
  const Number::Integer low = distribution.low.integer("random_uniform: low");
  const Number::Integer high = distribution.high.integer("random_uniform: high");
  if (high <= low || !holds(generator.dtype, low) || !holds(generator.dtype, high - 1) ||
      !holds(DType::kUInt64, high - low)) {
    fail("random_uniform: [{}, {}) is empty or overflows {}; give low < high within the dtype",
         distribution.low.to_string(), distribution.high.to_string(), name(generator.dtype));
  }
  generator.first = static_cast<std::uint64_t>(low);
  generator.count = static_cast<std::uint64_t>(high - low);
}

/// `axes` run from the row outwards. Their steps are global and then local.
// NOLINTNEXTLINE(misc-no-recursion): as deep as the rank.
void append_box(const Tensor& component, std::int64_t global, std::int64_t local,
                std::span<const Region::Axis> axes, std::vector<GeneratedBox>& boxes) {
  if (std::ssize(axes) > GeneratedBox::kMostDims + 1) {
    const Region::Axis& outer = axes.back();
    for (std::int64_t i = 0; i < outer.size; ++i) {
      append_box(component, global + i * outer.from, local + i * outer.to,
                 axes.first(axes.size() - 1), boxes);
    }
    return;
  }
  GeneratedBox box{static_cast<char*>(component.data()) + local * size_of(component.dtype()),
                   global, axes[0].size};
  for (const Region::Axis& axis : axes.subspan(1))
    box.dims.at(box.num_dims++) = {axis.size, axis.to, axis.from};
  boxes.push_back(box);
}

}  // namespace

Generator constant(std::string_view operation, const Number& value, DType dtype) {
  return {.pattern = value.pattern(fmt::format("{}: the value", operation), dtype)};
}

Generator uniform(const Uniform& distribution, DType dtype) {
  if (dtype == DType::kBool || is_complex(dtype) || is_opaque(dtype)) {
    fail("random_uniform: {} has no range to draw from; use a real float or an integer dtype",
         name(dtype));
  }
  Generator generator{.kind = Generator::Kind::kUniform, .dtype = dtype, .seed = distribution.seed};
  is_float(dtype) ? set_float_bounds(distribution, generator)
                  : set_integer_bounds(distribution, generator);
  return generator;
}

Generator normal(const Normal& distribution, DType dtype) {
  if (!is_float(dtype)) {
    fail("random_normal: {} is not a real float; use a dtype such as float32", name(dtype));
  }
  const double mean = distribution.mean;
  const double stddev = distribution.stddev;
  if (!std::isfinite(mean) || !std::isfinite(stddev) || stddev < 0) {
    fail("random_normal: mean is {} and stddev {}; give finite ones, and a stddev of 0 or more",
         mean, stddev);
  }
  Number(std::abs(mean) + stddev).pattern("random_normal: |mean| + stddev", dtype);
  return {.kind = Generator::Kind::kNormal,
          .dtype = dtype,
          .seed = distribution.seed,
          .offset = mean,
          .scale = stddev};
}

void append_boxes(const DTensor& tensor, std::size_t index, std::vector<GeneratedBox>& boxes) {
  const Tensor component = tensor.component(index);
  for (auto& [global, local, axes] : component_regions(
           tensor.layout(), tensor.shape(), tensor.position(index), component.strides())) {
    if (axes.empty() || axes.back().from != 1 || axes.back().to != 1) axes.push_back({1, 1, 1});
    std::ranges::reverse(axes);
    append_box(component, global, local, axes, boxes);
  }
}

}  // namespace shardmesh
