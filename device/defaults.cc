#include "shardmesh/device/defaults.h"

#include <vector>

#include "shardmesh/core/fail.h"

namespace shardmesh {
namespace {

/// Weak, so that scopes may end in any order and on any thread, as those of coroutines do.
std::vector<std::weak_ptr<const Whereabouts>>& scopes() {
  thread_local std::vector<std::weak_ptr<const Whereabouts>> stack;
  std::erase_if(stack, [](const auto& scope) { return scope.expired(); });
  return stack;
}

}  // namespace

DefaultScope::DefaultScope(Whereabouts where)
    : where_(std::make_shared<const Whereabouts>(std::move(where))) {
  scopes().push_back(where_);
}

std::optional<Whereabouts> DefaultScope::current() {
  std::shared_ptr<const Whereabouts> latest;
  for (const auto& scope : scopes()) {
    if (auto where = scope.lock()) latest = std::move(where);
  }
  return latest ? std::optional(*latest) : std::nullopt;
}

Layout replicated_on(const Mesh& mesh, std::int64_t rank) {
  return mesh.is_single_device() ? Layout::on_single_device(mesh) : Layout::replicated(mesh, rank);
}

Layout default_layout(std::string_view operation, std::int64_t rank,
                      const std::optional<Whereabouts>& fallback) {
  std::optional<Whereabouts> where = DefaultScope::current();
  if (!where) where = fallback;
  if (!where) {
    fail("{}: no layout is given and no default is set; give one, or set a default mesh or layout",
         operation);
  }
  if (const Mesh* mesh = std::get_if<Mesh>(&*where)) return replicated_on(*mesh, rank);
  const Layout& layout = std::get<Layout>(*where);
  if (!layout.is_single_device() && layout.rank() != rank) {
    fail("{}: the tensor has rank {}, but the default layout {} has rank {}; give it a layout",
         operation, rank, layout.summary(), layout.rank());
  }
  return layout;
}

}  // namespace shardmesh
