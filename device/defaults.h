#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>

#include "shardmesh/layout/layout.h"

#pragma GCC visibility push(default)
/// Where a new tensor goes when its call names no layout.
namespace shardmesh {

/// A layout, or a mesh to replicate on.
using Whereabouts = std::variant<Mesh, Layout>;

/// Owns the default of the thread that makes it, until it is destroyed. The latest scope wins.
class DefaultScope {
 public:
  [[nodiscard]] explicit DefaultScope(Whereabouts where);

  /// What this thread's latest scope holds.
  static std::optional<Whereabouts> current();

 private:
  std::shared_ptr<const Whereabouts> where_;
};

/// The layout for a tensor of this rank: from this thread's scope, or else from `fallback`. Throws
/// InvalidArgument, naming `operation`, if there is neither or the rank does not fit.
Layout default_layout(std::string_view operation, std::int64_t rank,
                      const std::optional<Whereabouts>& fallback = {});

/// A whole copy on every device, for a single-device mesh too.
Layout replicated_on(const Mesh& mesh, std::int64_t rank);

}  // namespace shardmesh
#pragma GCC visibility pop
