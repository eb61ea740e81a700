#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "shardmesh/device/defaults.h"
#include "shardmesh/device/device.h"
#include "shardmesh/device/number.h"

#pragma GCC visibility push(default)
/// Makes tensors shard by shard: no whole copy exists, and nothing is sent. With no layout, they
/// go where this thread's DefaultScope says. Under a pending sum or product, the first device of
/// each group holds the value and the others the identity. What Device says of streams and errors
/// holds here too.
namespace shardmesh {

DTensor zeros(const Dims& shape, DType dtype, const std::optional<Layout>& layout = {},
              const Streams& streams = {}, Device& device = default_device());
DTensor ones(const Dims& shape, DType dtype, const std::optional<Layout>& layout = {},
             const Streams& streams = {}, Device& device = default_device());
/// Refuses a value that the dtype cannot hold, but for the rounding of a float.
DTensor full(const Dims& shape, const Number& value, DType dtype,
             const std::optional<Layout>& layout = {}, const Streams& streams = {},
             Device& device = default_device());

/// The values at some indices, in any memory, with the shape of that shard.
using ShardReader = std::function<Tensor(const ShardRanges&)>;

/// Calls `read` once for each distinct local shard that is not empty, and copies what it returns
/// before the next call. Floats are cast to `dtype`.
DTensor from_callback(const ShardReader& read, const Dims& shape, DType dtype,
                      const std::optional<Layout>& layout = {}, const Streams& streams = {},
                      Device& device = default_device());

// Each random element is a function of the seed and of its row-major index in the whole tensor: the
// same bits in every layout, on any number of devices, and on the CPU and the GPU.

struct Uniform {
  std::uint64_t seed = 0;
  Number low = 0;   ///< Included.
  Number high = 1;  ///< Left out, even after rounding.
};
/// Of a real floating-point or an integer dtype.
DTensor random_uniform(const Dims& shape, DType dtype, const Uniform& distribution,
                       const std::optional<Layout>& layout = {}, const Streams& streams = {},
                       Device& device = default_device());

struct Normal {
  std::uint64_t seed = 0;
  double mean = 0;
  double stddev = 1;
};
/// Of a real floating-point dtype.
DTensor random_normal(const Dims& shape, DType dtype, const Normal& distribution,
                      const std::optional<Layout>& layout = {}, const Streams& streams = {},
                      Device& device = default_device());

/// Device's functions of these names, in the default layout.
DTensor empty(const Dims& shape, DType dtype);
DTensor distribute(const Tensor& whole);

}  // namespace shardmesh
#pragma GCC visibility pop
