// load and load_into, in two steps: all read the index and check the request, then the data.

#include <algorithm>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/loader.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/progress.h"
#include "shardmesh/checkpoint/scales.h"
#include "shardmesh/checkpoint/team.h"
#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/tensor/overlap.h"

namespace shardmesh {
namespace checkpoint {
namespace {

constexpr std::string_view kOperation = "load";

/// Starts an error about one tensor.
std::string subject(std::string_view name) {
  return fmt::format("{}: tensor {}", kOperation, quote(name));
}

const StoredTensor& find_tensor(const Catalog& catalog, const std::string& path,
                                const std::string& name) {
  if (const StoredTensor* found = catalog.find(name)) {
    catalog.check_readable(*found);
    return *found;
  }
  std::vector<std::string> names;
  names.reserve(catalog.tensors.size());
  for (const StoredTensor& tensor : catalog.tensors) names.push_back(tensor.name);
  // The same model is often saved with and without a prefix such as "model.".
  const auto prefixed = std::find_if(names.begin(), names.end(), [&](const std::string& other) {
    return other.ends_with('.' + name) || name.ends_with('.' + other);
  });
  const auto meant = prefixed != names.end() ? *prefixed : closest(name, names);
  fail("{}: {} has no tensor {}; {}", kOperation, quote_path(path), quote(name),
       name.find('*') != std::string::npos ? "to use patterns, give Rules"
       : meant                             ? fmt::format("did you mean {}?", quote(*meant))
                                           : "'shardmesh inspect' lists those that it has");
}

/// A caller that asks for both widened codes and their scales would apply those again.
void check_scales(const Catalog& catalog, const NamedViews& outs) {
  for (const auto& [name, out] : outs) {
    const auto scaling = find_scaling(kOperation, catalog, *catalog.find(name), out.dtype());
    if (scaling && outs.contains(scaling->scales->name)) {
      fail(
          "{} is dequantised when it is read as {}, so {} no longer applies to it; leave that out, "
          "or keep the codes' dtype",
          subject(name), shardmesh::name(out.dtype()), quote(scaling->scales->name));
    }
  }
}

/// `prepare` checks the request against the catalog, and gives the tensors to fill.
NamedViews load_with(const std::string& path, const std::vector<Mesh>& meshes,
                     const CheckpointOptions& options,
                     const std::function<NamedViews(const Catalog&)>& prepare) {
  Team team(std::string(kOperation), meshes, 0, quote_path(path));
  Catalog catalog;
  NamedViews outs;
  const std::string identity = team.broadcast([&] {
    check_path(kOperation, path);
    catalog = Catalog::open(path);
    outs = prepare(catalog);
    check_scales(catalog, outs);
    return std::to_string(catalog.identity);
  });

  team.gather([&] {
    if (identity != std::to_string(catalog.identity)) {
      fail<CheckpointError>("{} is not the checkpoint that the first rank sees; give all the same",
                            quote_path(path));
    }
    std::vector<DTensor> tensors;
    std::int64_t total = 0;
    for (const auto& entry : outs) {
      tensors.insert(tensors.end(), entry.second.tensors().begin(), entry.second.tensors().end());
      total += Loader::bytes_of(entry.second);
    }
    const Queues queues = queues_for(kOperation, tensors, options.streams, Access::kWrite);
    Progress progress("Loading", total, options, team.is_leader());
    const Advance advance = [&](std::int64_t bytes) {
      progress.advance(bytes);
      team.keep_alive();
    };
    Loader loader(team.session(), catalog, queues, advance);
    for (const auto& [name, out] : outs) {
      const StoredTensor& stored = *catalog.find(name);
      const auto scaling = find_scaling(kOperation, catalog, stored, out.dtype());
      const bool widens = scaling && Loader::bytes_of(out) > 0;
      loader.add(stored, out,
                 widens ? std::make_shared<const Scales>(catalog, stored, *scaling) : nullptr);
    }
    loader.finish();
    return "";
  });
  return outs;
}

NamedTensors tensors_of(const NamedViews& wholes) {
  NamedTensors tensors;
  for (const auto& [name, whole] : wholes)
    tensors.emplace_hint(tensors.end(), name, whole.tensors()[0]);
  return tensors;
}

NamedViews allocate(const Catalog& catalog, const std::string& path, const NamedLayouts& layouts,
                    const CheckpointOptions& options, Device& device) {
  NamedViews tensors;
  for (const auto& [name, layout] : layouts) {
    const StoredTensor& stored = find_tensor(catalog, path, name);
    const DType dtype = dtype_under(kOperation, catalog, stored, options.dtype);
    layout.check_shape(subject(name), stored.shape);
    if (!layout.partial().axes.empty())
      check_reducible(subject(name), dtype, layout.partial().reduction);
    tensors.emplace_hint(tensors.end(), name,
                         device.empty(stored.shape, dtype, layout, options.streams));
  }
  return tensors;
}

}  // namespace
}  // namespace checkpoint

using namespace checkpoint;  // NOLINT(google-build-using-namespace)

NamedTensors load(const std::string& path, const NamedLayouts& layouts,
                  const CheckpointOptions& options, Device& device) {
  std::vector<Mesh> meshes;
  for (const auto& entry : layouts) meshes.push_back(entry.second.mesh());
  return tensors_of(load_with(path, meshes, options, [&](const Catalog& catalog) {
    return allocate(catalog, path, layouts, options, device);
  }));
}

NamedTensors load(const std::string& path, const Rules& rules, const CheckpointOptions& options,
                  Device& device) {
  return tensors_of(load_with(path, rules.meshes(), options, [&](const Catalog& catalog) {
    return allocate(catalog, path,
                    rules.apply(kOperation, shapes_under(kOperation, catalog, options.dtype)),
                    options, device);
  }));
}

void load_into(const std::string& path, const NamedTensors& outs,
               const CheckpointOptions& options) {
  load_into(path, NamedViews(outs.begin(), outs.end()), options);
}

template <>
void load_into<void>(const std::string& path, const NamedViews& outs,
                     const CheckpointOptions& options) {
  std::vector<Mesh> meshes;
  std::vector<End> ends;
  for (const auto& entry : outs) {
    for (const DTensor& tensor : ends.emplace_back(entry.second).tensors)
      meshes.push_back(tensor.layout().mesh());
  }
  load_with(path, meshes, options, [&](const Catalog& catalog) {
    for (const auto& [name, out] : outs) {
      const StoredTensor& stored = find_tensor(catalog, path, name);
      if (stored.shape != out.shape()) {
        fail("{} has shape {} in {}, but its destination has shape {}; make them equal",
             subject(name), to_string(stored.shape), quote_path(path), to_string(out.shape()));
      }
      if (cast_dtype(kOperation, out.dtype(), options.dtype) != out.dtype() &&
          codes_of(catalog, stored) == nullptr) {
        fail("{} goes into {}, which is not the dtype given; leave dtype out", subject(name),
             shardmesh::name(out.dtype()));
      }
      check_castable(subject(name), stored.dtype, out.dtype());
    }
    try {
      check_destinations(kOperation, {}, ends);
    } catch (const BatchError& error) {
      std::vector<std::string> names;
      for (const std::size_t t : error.tensors()) {
        names.push_back(quote(std::next(outs.begin(), static_cast<std::ptrdiff_t>(t))->first));
      }
      fail("{} (in {})", error.what(), fmt::join(names, " and "));
    }
    return outs;
  });
}

}  // namespace shardmesh
