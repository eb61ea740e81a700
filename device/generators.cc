#include "shardmesh/device/generators.h"

#include <cmath>

#include "shardmesh/core/fail.h"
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

/// Cuts one component into boxes.
class BoxCutter {
 public:
  BoxCutter(const Tensor& component, const Dims& shape, const ShardRanges& ranges,
            std::vector<GeneratedBox>& boxes)
      : component_(component),
        global_strides_(dense_strides(shape)),
        ranges_(ranges),
        boxes_(boxes) {}

  /// Takes each range of each of the first `dims` dimensions in turn.
  // NOLINTNEXTLINE(misc-no-recursion): as deep as the rank.
  void cut(std::size_t dims, std::int64_t local, std::int64_t global,
           const std::vector<GeneratedBox::Dim>& inner) {
    if (dims == 0) return emit(local, global, inner);
    const std::int64_t local_stride = component_.strides()[dims - 1];
    const std::int64_t global_stride = global_strides_[dims - 1];
    for (const Range& range : ranges_[dims - 1]) {
      std::vector<GeneratedBox::Dim> with = inner;
      GeneratedBox::Dim& last = with.back();
      if (last.extent * last.local_stride == local_stride &&
          last.extent * last.global_stride == global_stride) {
        last.extent *= range.size();
      } else if (range.size() > 1) {
        with.push_back({range.size(), local_stride, global_stride});
      }
      cut(dims - 1, local, global + range.start * global_stride, with);
      local += range.size() * local_stride;
    }
  }

 private:
  /// `dims` run from the row outwards.
  // NOLINTNEXTLINE(misc-no-recursion): as deep as the rank.
  void emit(std::int64_t local, std::int64_t global, std::span<const GeneratedBox::Dim> dims) {
    if (std::ssize(dims) > GeneratedBox::kMostDims + 1) {
      const GeneratedBox::Dim& outer = dims.back();
      for (std::int64_t i = 0; i < outer.extent; ++i) {
        emit(local + i * outer.local_stride, global + i * outer.global_stride,
             dims.first(dims.size() - 1));
      }
      return;
    }
    GeneratedBox box{static_cast<char*>(component_.data()) + local * size_of(component_.dtype()),
                     global, dims[0].extent, std::ssize(dims) - 1};
    std::copy(dims.begin() + 1, dims.end(), box.dims.begin());
    boxes_.push_back(box);
  }

  const Tensor& component_;
  Dims global_strides_;
  const ShardRanges& ranges_;
  std::vector<GeneratedBox>& boxes_;
};

}  // namespace

Generator constant(std::string_view operation, const Number& value, DType dtype) {
  return {.pattern = value.pattern(fmt::format("{}: the value", operation), dtype)};
}

Generator uniform(const Uniform& distribution, DType dtype) {
  if (dtype == DType::kBool || is_complex(dtype)) {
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

void append_boxes(const Tensor& component, const Dims& shape, const ShardRanges& ranges,
                  std::vector<GeneratedBox>& boxes) {
  BoxCutter(component, shape, ranges, boxes).cut(shape.size(), 0, 0, {{1, 1, 1}});
}

}  // namespace shardmesh
