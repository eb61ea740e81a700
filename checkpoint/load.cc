// load and load_into, in two steps: all read the index and check the request, then the data.

#include <algorithm>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/loader.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/planes.h"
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
  if (const StoredTensor* found = find_stored(catalog, name)) {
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
std::vector<Reading> readings_for(const Catalog& catalog, const NamedViews& outs) {
  std::vector<Reading> readings;
  for (const auto& [name, out] : outs) {
    const Reading& reading =
        readings.emplace_back(reading_as(kOperation, catalog, name, out.dtype()));
    if (!reading.scaling) continue;
    for (const StoredTensor* scale : scales_of(catalog, *reading.stored)) {
      if (!outs.contains(scale->name)) continue;
      fail(
          "{} is dequantised when it is read as {}, so {} no longer applies to it; leave that out, "
          "or keep the codes' dtype",
          subject(name), shardmesh::name(out.dtype()), quote(scale->name));
    }
  }
  return readings;
}

/// `prepare` checks the request against the catalog, and gives the tensors to fill.
NamedViews load_with(const std::string& path, const std::vector<Mesh>& meshes,
                     const CheckpointOptions& options,
                     const std::function<NamedViews(const Catalog&)>& prepare) {
  Team team(std::string(kOperation), meshes, 0, quote_path(path));
  Catalog catalog;
  NamedViews outs;
  std::vector<Reading> readings;
  const std::string identity = team.broadcast([&] {
    check_path(kOperation, path);
    catalog = Catalog::open(path);
    outs = prepare(catalog);
    readings = readings_for(catalog, outs);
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
    auto reading = readings.begin();
    for (const auto& [name, out] : outs) {
      const auto& [stored, dtype, scaling] = *reading++;
      if (Loader::bytes_of(out) == 0) continue;
      const auto scales =
          scaling ? std::make_shared<const Scales>(catalog, *stored, *scaling) : nullptr;
      loader.add(scales ? scales->values() : *stored, out, scales);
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
    find_tensor(catalog, path, name);
    const Reading reading = reading_under(kOperation, catalog, name, options.dtype);
    const DType dtype = reading.dtype;
    layout.check_shape(subject(name), reading.shape());
    if (!layout.partial().axes.empty())
      check_reducible(subject(name), dtype, layout.partial().reduction);
    tensors.emplace_hint(tensors.end(), name,
                         device.empty(reading.shape(), dtype, layout, options.streams));
  }
  return tensors;
}

void check_destination(const Catalog& catalog, const std::string& path, const std::string& name,
                       const View& out, const CheckpointOptions& options) {
  const StoredTensor& stored = find_tensor(catalog, path, name);
  const bool quantized = !out.quantized().empty();
  if (!quantized && cast_dtype(kOperation, out.dtype(), options.dtype) != out.dtype() &&
      codes_of(catalog, stored) == nullptr) {
    fail("{} goes into {}, which is not the dtype given; leave dtype out", subject(name),
         shardmesh::name(out.dtype()));
  }
  const Reading reading = reading_as(kOperation, catalog, name, out.dtype());
  if (reading.shape() != out.shape()) {
    fail("{} has shape {} in {}, but its destination has shape {}; make them equal", subject(name),
         to_string(reading.shape()), quote_path(path), to_string(out.shape()));
  }
  if (!reading.scaling) check_castable(subject(name), stored.dtype, out.dtype());
}

void add_out(NamedViews& outs, const NamedViews& more) {
  for (const auto& [name, out] : more) {
    if (!outs.emplace(name, out).second)
      fail("{} is read as part of a quantised tensor; leave it out", subject(name));
  }
}

/// Fills quantised destinations that cannot be read into, a batch of stopovers at a time.
void load_by_stopovers(const std::string& path, std::uint64_t identity, const NamedViews& outs,
                       const CheckpointOptions& options) {
  for (const std::vector<std::string>& batch : batches_of_stopovers(outs)) {
    std::vector<Mesh> meshes;
    std::vector<View> targets;
    for (const std::string& name : batch)
      meshes.push_back(targets.emplace_back(outs.at(name)).tensors()[0].layout().mesh());
    std::vector<View> stopovers;
    load_with(path, meshes, options, [&](const Catalog& catalog) {
      if (catalog.identity != identity)
        fail<CheckpointError>("{} was replaced while it was being read", quote_path(path));
      NamedViews reads;
      for (const std::string& name : batch) {
        const View& stopover =
            stopovers.emplace_back(stopover_for(catalog, name, outs.at(name), options.streams));
        const Quantized* quantized = stopover.as_quantized();
        add_out(reads, quantized != nullptr ? planes_to_load(catalog, name, *quantized)
                                            : NamedViews{{name, stopover}});
      }
      return reads;
    });
    try {
      default_device().relayout_into(stopovers, targets, {.streams = options.streams});
    } catch (const BatchError& error) {
      fail("{}: {}", subject(batch[error.tensors()[0]]), error.what());
    }
  }
  Session::current()->synchronize();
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
  NamedViews indirect;
  std::uint64_t identity = 0;
  load_with(path, meshes, options, [&](const Catalog& catalog) {
    identity = catalog.identity;
    NamedViews direct;
    for (const auto& [name, out] : outs) {
      check_destination(catalog, path, name, out, options);
      if (out.quantized().empty()) {
        add_out(direct, {{name, out}});
      } else if (out.as_quantized() != nullptr &&
                 !scales_of(catalog, *find_stored(catalog, name)).empty()) {
        add_out(direct, planes_to_load(catalog, name, *out.as_quantized()));
      } else {
        indirect.emplace(name, out);
      }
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
    return direct;
  });
  if (!indirect.empty()) load_by_stopovers(path, identity, indirect, options);
}

}  // namespace shardmesh
