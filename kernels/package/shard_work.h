#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardmesh/kernels/call/runtime.h"
#include "shardmesh/kernels/package/content.h"
#include "shardmesh/kernels/package/invocation.h"

namespace shardmesh::kernels {

/// What one device does for a call of a package.
struct ShardWork {
  /// Picks the variants whose conditions hold at a position, and compiles them or finds them in the
  /// runtime's cache. Touches no GPU. Throws InvalidArgument.
  static ShardWork plan(const PackageContent& package, const Invocation& invocation,
                        const Choice& choice, std::int64_t position, const GpuFacts& gpu,
                        Runtime& runtime);

  std::optional<AnyCall> call;       ///< None if the shard is empty.
  std::vector<std::size_t> buffers;  ///< The call's: an input, an output, or last, the workspace.
  std::int64_t workspace_bytes = 0;
  /// The outputs that reduce over nothing here, and so hold that reduction's identity.
  std::vector<std::pair<std::size_t, Reduction>> identities;
};

}  // namespace shardmesh::kernels
