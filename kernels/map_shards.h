#pragma once

#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "shardmesh/device/device.h"
#include "shardmesh/kernels/rule.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// One device's outputs from its inputs, which it must not change. On a GPU it calls `lend_to` on
/// each input, and makes each output with the stream that computes it.
using ShardFunction = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

/// Calls `function` on each local device's shards, and joins the results with no copy. Inputs are
/// first relaid out as the rule needs; a Tensor is a whole array that every process has. An output
/// that lacks a split dimension comes back pending.
///
/// A device with none of a dimension is skipped, if others have some. If all of this process's are,
/// `function` is called once on zeros, to learn its outputs' dtypes. Across processes, all make the
/// same call.
std::vector<DTensor> map_shards(const ShardFunction& function,
                                std::span<const std::variant<DTensor, Tensor>> inputs,
                                const kernels::Rule& rule, Device& device = default_device());

/// It also gets, for each output, the share that this shard has of the elements that the output
/// reduces over. Means of shards, times their shares, add up to the mean of all.
using WeighingFunction =
    std::function<std::vector<Tensor>(const std::vector<Tensor>&, const std::vector<double>&)>;
std::vector<DTensor> map_weighed_shards(const WeighingFunction& function,
                                        std::span<const std::variant<DTensor, Tensor>> inputs,
                                        const kernels::Rule& rule,
                                        Device& device = default_device());

}  // namespace shardmesh
#pragma GCC visibility pop
