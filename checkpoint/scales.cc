#include "shardmesh/checkpoint/scales.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/quantize/arithmetic.h"

namespace shardmesh::checkpoint {
namespace {

/// Its bias is one more than usual, and what would be negative zero is its only NaN.
float from_fnuz(std::uint8_t code, int mantissa_bits) {
  if (code == 0x80) return std::numeric_limits<float>::quiet_NaN();
  const int exponent = (code & 0x7f) >> mantissa_bits;
  const int mantissa = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
  const int bias = 1 << (6 - mantissa_bits);
  const float size =
      std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  return code > 0x80 ? -size : size;
}

float value_of(std::uint8_t code, const StoredTensor& codes) {
  if (codes.packing == 2) return quantize::from_e2m1(code);
  if (codes.dtype == DType::kFloat8E4M3FNUZ) return from_fnuz(code, 3);
  if (codes.dtype == DType::kFloat8E5M2FNUZ) return from_fnuz(code, 2);
  return codes.dtype == DType::kFloat8E5M2 ? Float8E5M2{code}.widen() : Float8E4M3FN{code}.widen();
}

StoredTensor unpacked(StoredTensor codes) {
  codes.packing = 2;
  codes.shape.back() *= 2;
  for (std::vector<Range>& piece : codes.grid.back()) {
    for (Range& range : piece) range = {range.start * 2, range.stop * 2};
  }
  return codes;
}

}  // namespace

Scales::Scales(const Catalog& catalog, const StoredTensor& codes, const Scaling& scaling)
    : tensor_(scaling.packing == 2 ? unpacked(codes) : codes), blocks_(scaling.blocks) {
  Dims counts;
  for (const quantize::Ruler& ruler : blocks_) counts.push_back(ruler.num_blocks());
  strides_ = dense_strides(counts);
  if (is_float(scaling.scales->dtype)) {
    values_ = read_whole<float>(catalog, *scaling.scales, DType::kFloat32);
  } else {
    const auto exponents =
        read_whole<std::uint8_t>(catalog, *scaling.scales, scaling.scales->dtype);
    values_.resize(exponents.size());
    std::ranges::transform(exponents, values_.begin(), quantize::from_e8m0);
  }
  if (scaling.global != nullptr) {
    const auto globals = read_whole<float>(catalog, *scaling.global, DType::kFloat32);
    for (std::size_t i = 0; i < values_.size(); ++i) {
      const float global = globals[i / (values_.size() / globals.size())];
      values_[i] = scaling.global_divides ? values_[i] / global : values_[i] * global;
    }
  }
  for (std::size_t code = 0; code < by_code_.size(); ++code)
    by_code_[code] = value_of(static_cast<std::uint8_t>(code), tensor_);
}

void Scales::widen(const ShardRanges& shard, Range elements, const char* codes,
                   float* values) const {
  std::vector<Dims> stops(shard.size());  // Of each range, in the shard's own indices.
  for (std::size_t d = 0; d < shard.size(); ++d) {
    for (const Range range : shard[d]) stops[d].push_back(range.size());
    std::partial_sum(stops[d].begin(), stops[d].end(), stops[d].begin());
  }
  for (std::int64_t at = elements.start; at < elements.stop;) {
    std::int64_t count = elements.stop - at;  // Those that are consecutive and share a scale.
    std::int64_t scale = 0;
    std::int64_t rest = at;
    for (std::size_t d = shard.size(); d-- > 0; rest /= stops[d].back()) {
      const std::int64_t local = rest % stops[d].back();
      const auto stop = std::ranges::upper_bound(stops[d], local);
      const std::int64_t index = shard[d][stop - stops[d].begin()].stop - (*stop - local);
      const std::int64_t block = blocks_[d].block_at(index);
      scale += block * strides_[d];
      if (d + 1 == shard.size())
        count = std::min({count, *stop - local, blocks_[d].start_of(block + 1) - index});
    }
    const float factor = values_[scale];
    const std::int64_t stop = at + count;
    for (; tensor_.packing == 1 && at < stop; ++at)
      *values++ = by_code_[static_cast<std::uint8_t>(codes[at - elements.start])] * factor;
    for (; at < stop; ++at) {
      const auto both = static_cast<std::uint8_t>(codes[at / 2 - elements.start / 2]);
      *values++ = by_code_[both >> at % 2 * 4] * factor;
    }
  }
}

}  // namespace shardmesh::checkpoint
