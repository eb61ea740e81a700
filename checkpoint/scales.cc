#include "shardmesh/checkpoint/scales.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "shardmesh/checkpoint/reader.h"

namespace shardmesh::checkpoint {
namespace {

template <class Element>
std::vector<Element> read_whole(const Catalog& catalog, const StoredTensor& tensor, DType dtype) {
  std::vector<Element> values(num_elements(tensor.shape));
  Reader reader(catalog, [](std::int64_t /*bytes*/) {});
  const ShardRanges all = StoredTensor::whole("", dtype, tensor.shape, {}).ranges(0);
  for (Read& read : plan_reads(tensor, ShardFinder(tensor), Portion::dense(all, dtype))) {
    read.to = reinterpret_cast<char*>(values.data());
    reader.add(std::move(read));
  }
  reader.flush();
  return values;
}

float from_exponent(std::uint8_t code) {
  constexpr int kBias = 127;
  return code == UINT8_MAX ? std::numeric_limits<float>::quiet_NaN()
                           : std::ldexp(1.0F, code - kBias);
}

}  // namespace

Scales::Scales(const Catalog& catalog, const StoredTensor& codes, Scaling scaling)
    : block_(std::move(scaling.block)) {
  Dims counts;
  for (std::size_t d = 0; d < block_.size(); ++d)
    counts.push_back(ceil_div(codes.shape[d], block_[d]));
  strides_ = dense_strides(counts);
  if (is_float(scaling.scales->dtype)) {
    values_ = read_whole<float>(catalog, *scaling.scales, DType::kFloat32);
  } else {
    const auto exponents =
        read_whole<std::uint8_t>(catalog, *scaling.scales, scaling.scales->dtype);
    values_.resize(exponents.size());
    std::ranges::transform(exponents, values_.begin(), from_exponent);
  }
  std::array<std::uint8_t, 256> every{};
  std::iota(every.begin(), every.end(), 0);
  copy_on_host({copy_of(Region::run(0, 0, every.size()), codes.dtype, DType::kFloat32)},
               reinterpret_cast<const char*>(every.data()),
               reinterpret_cast<char*>(by_code_.data()));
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
      scale += index / block_[d] * strides_[d];
      if (d + 1 == shard.size())
        count = std::min({count, *stop - local, block_[d] - index % block_[d]});
    }
    const float factor = values_[scale];
    for (at += count; count > 0; --count)
      *values++ = by_code_[static_cast<std::uint8_t>(*codes++)] * factor;
  }
}

}  // namespace shardmesh::checkpoint
