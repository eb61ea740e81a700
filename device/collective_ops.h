#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/device/device.h"

#pragma GCC visibility push(default)
/// Collectives over named mesh axes. Each works within the groups of devices that differ only on
/// `axes`, in mesh order, takes uneven shards, and returns a new tensor. They are relayouts, so
/// what Device says of streams, processes and errors holds for them.
namespace shardmesh {

using Axes = std::vector<std::string>;

/// Reduces the components along `axes`, which are pending or replicate, and leaves the result on
/// all of them. The default reduction is the pending one, or else the sum.
DTensor all_reduce(const DTensor& tensor, const Axes& axes, std::optional<Reduction> reduction = {},
                   const RelayoutOptions& options = {}, Device& device = default_device());

/// Likewise, but splits the result's dimension `dim` over `axes`, as its most minor ones.
DTensor reduce_scatter(const DTensor& tensor, const Axes& axes, std::int64_t dim,
                       std::optional<Reduction> reduction = {}, const RelayoutOptions& options = {},
                       Device& device = default_device());

/// Stops splitting over `axes`.
DTensor all_gather(const DTensor& tensor, const Axes& axes, const RelayoutOptions& options = {},
                   Device& device = default_device());

/// Moves `axes` from the dimensions that they split to dimension `dim`, as its most minor ones.
DTensor all_to_all(const DTensor& tensor, const Axes& axes, std::int64_t dim,
                   const RelayoutOptions& options = {}, Device& device = default_device());

/// Gives every device the component of member `root` of its group. `axes` must not split.
DTensor broadcast(const DTensor& tensor, const Axes& axes, std::int64_t root = 0,
                  const RelayoutOptions& options = {}, Device& device = default_device());

/// Member i of each group sends its component to member `targets[i]`. If the shards differ in size,
/// the result's layout states the new sizes.
DTensor permute(const DTensor& tensor, const Axes& axes, const Dims& targets,
                const RelayoutOptions& options = {}, Device& device = default_device());

/// Returns when the processes of this one's groups have finished their queued work and called it.
/// No axes means all.
void barrier(const Mesh& mesh, const Axes& axes = {}, Device& device = default_device());

/// The same for every process of the session, in joined jobs too.
void barrier();

}  // namespace shardmesh
#pragma GCC visibility pop
