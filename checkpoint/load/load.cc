// The calls that load: they match what is asked for with what is stored, and leave the reading to
// `read_together`.

#include <algorithm>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/checkpoint/load/destinations.h"
#include "shardmesh/checkpoint/load/together.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/planes.h"
#include "shardmesh/checkpoint/save/background.h"
#include "shardmesh/checkpoint/state/filler.h"
#include "shardmesh/checkpoint/state/naming.h"
#include "shardmesh/checkpoint/state/tree.h"
#include "shardmesh/checkpoint/state/values.h"
#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh {
namespace checkpoint {
namespace {

/// One process's share of one load.
class Loading {
 public:
  Loading(const std::string& path, const std::vector<Mesh>& meshes,
          const CheckpointOptions& options, Device& device)
      : path_(path),
        options_(options),
        device_(device),
        team_(std::string(kLoad), callers_of(kLoad, meshes, options.ranks), path) {
    await_background_save_to(path);
  }

  /// `make_state` may look at the catalog.
  LoadedState run(bool with_values, const std::function<State(const Catalog&)>& make_state) {
    const ProfilerRange range("load");
    read_together(team_, catalog_, options_, [&] {
      check_path(kLoad, path_);
      const Naming naming(kLoad, options_);
      catalog_ = open_as_named(path_, naming, with_values || !options_.strict);
      result_.state = make_state(catalog_);
      return sort_out(match(naming));
    });
    for (const std::vector<std::string>& batch : batches_of_stopovers(indirect_))
      load_by_stopovers(batch);
    if (!indirect_.empty()) team_.session().synchronize();
    return std::move(result_);
  }

 private:
  /// Fills in the values, and returns the tensors to read.
  NamedViews match(const Naming& naming) {
    const Session& session = team_.session();
    const Client& self = session.clients()[session.self()];
    Filler filler(catalog_, self.task, session.topology(/*with_gpus=*/false).size_of(self.job));
    filler.fill(result_.state);

    NamedViews outs;
    std::set<std::string> missing;
    for (const auto& [name, slot] : filler.tensors()) {
      if (const auto* view = slot->get_if<View>()) outs.emplace_hint(outs.end(), name, *view);
      if (slot->get_if<Layout>() && !find_stored(catalog_, name)) missing.insert(name);
    }
    drop_tied(catalog_, path_, outs, [&](std::int64_t /*bytes*/) { team_.keep_alive(); });
    std::erase_if(outs, [&](const auto& entry) {
      return !find_stored(catalog_, entry.first) && missing.insert(entry.first).second;
    });
    for (const auto& entry : filler.missing()) missing.insert(entry.first);
    std::erase_if(missing, [&](const std::string& name) { return naming.leaves_out(name); });
    result_.missing = {missing.begin(), missing.end()};
    if (options_.strict && !missing.empty()) refuse(*missing.begin(), filler, missing.size() - 1);
    check_destinations(catalog_, path_, outs, options_);

    std::vector<bool> expected(catalog_.tensors.size());
    for (const auto& [name, slot] : filler.tensors()) {
      const StoredTensor* stored = find_stored(catalog_, name);
      if (stored == nullptr) continue;
      if (const auto* layout = slot->get_if<Layout>())
        *slot =
            outs.emplace(name, allocate(catalog_, name, *layout, options_, device_)).first->second;
      expected[stored - catalog_.tensors.data()] = true;
      for (const StoredTensor* scale : scales_of(catalog_, *stored)) {
        if (slot->get<View>().dtype() != stored->dtype)
          expected[scale - catalog_.tensors.data()] = true;
      }
    }
    result_.unexpected = filler.unexpected();
    for (std::size_t t = 0; t < expected.size(); ++t) {
      if (!expected[t]) result_.unexpected.push_back(catalog_.tensors[t].name);
    }
    std::ranges::sort(result_.unexpected);
    return outs;
  }

  [[noreturn]] void refuse(const std::string& name, const Filler& filler, std::size_t others) {
    if (catalog_.values.empty()) read_values(catalog_);  // It may be the name of one.
    const auto value = filler.missing().find(name);
    if (value == filler.missing().end()) refuse_missing(catalog_, path_, name, "tensor", others);
    if (value->second.empty()) refuse_missing(catalog_, path_, name, "value", others);
    fail("{}: {} {}", kLoad, quote(name), value->second);
  }

  /// Returns those that can be read into, and keeps the others for later.
  NamedViews sort_out(const NamedViews& outs) {
    NamedViews direct;
    for (const auto& [name, out] : outs) {
      if (out.quantized().empty()) {
        add_outs(direct, {{name, out}});
      } else if (out.as_quantized() != nullptr &&
                 !scales_of(catalog_, *find_stored(catalog_, name)).empty()) {
        add_outs(direct, planes_to_load(catalog_, name, *out.as_quantized()));
      } else {
        indirect_.emplace(name, out);
      }
    }
    return direct;
  }

  /// Fills quantised destinations that cannot be read into.
  void load_by_stopovers(const std::vector<std::string>& batch) const {
    std::vector<Mesh> meshes;
    std::vector<View> targets;
    for (const std::string& name : batch)
      meshes.push_back(targets.emplace_back(indirect_.at(name)).tensors()[0].layout().mesh());
    std::vector<View> stopovers;
    Team holders(std::string(kLoad), callers_of(kLoad, meshes, {}), path_);
    read_together(holders, catalog_, options_, [&] {
      NamedViews reads;
      for (const std::string& name : batch) {
        const View& stopover = stopovers.emplace_back(
            stopover_for(catalog_, name, indirect_.at(name), options_.streams));
        const Quantized* quantized = stopover.as_quantized();
        add_outs(reads, quantized != nullptr ? planes_to_load(catalog_, name, *quantized)
                                             : NamedViews{{name, stopover}});
      }
      return reads;
    });
    try {
      default_device().relayout_into(stopovers, targets, {.streams = options_.streams});
    } catch (const BatchError& error) {
      fail("{}: {}", subject(batch[error.tensors()[0]]), error.what());
    }
  }

  const std::string& path_;
  const CheckpointOptions& options_;
  Device& device_;
  Team team_;
  Catalog catalog_;
  NamedViews indirect_;
  LoadedState result_;
};

NamedTensors tensors_of(const LoadedState& loaded) {
  NamedTensors tensors;
  for (const auto& [name, value] : loaded.state.get<State::Dict>()) {
    if (const auto* whole = value.get_if<View>())
      tensors.emplace_hint(tensors.end(), name.get<std::string>(), whole->tensors()[0]);
  }
  return tensors;
}

}  // namespace
}  // namespace checkpoint

using namespace checkpoint;  // NOLINT(google-build-using-namespace)

LoadedState load_state(const std::string& path, State state, const CheckpointOptions& options,
                       Device& device) {
  std::vector<Mesh> meshes;
  for_each_leaf(kLoad, state, [&](const std::string&, const Path&, const State& leaf) {
    if (const auto* layout = leaf.get_if<Layout>()) meshes.push_back(layout->mesh());
    if (const auto* view = leaf.get_if<View>()) {
      for (const DTensor& tensor : view->tensors()) meshes.push_back(tensor.layout().mesh());
    }
  });
  return Loading(path, meshes, options, device).run(!is_flat(state), [&](const Catalog&) {
    return std::move(state);
  });
}

NamedTensors load(const std::string& path, const NamedLayouts& layouts,
                  const CheckpointOptions& options, Device& device) {
  return tensors_of(load_state(path, to_state(layouts), options, device));
}

NamedTensors load(const std::string& path, const Rules& rules, const CheckpointOptions& options,
                  Device& device) {
  return tensors_of(
      Loading(path, rules.meshes(), options, device).run(false, [&](const Catalog& catalog) {
        return to_state(rules.apply(kLoad, shapes_under(kLoad, catalog, options.dtype)));
      }));
}

void load_into(const std::string& path, const NamedTensors& outs,
               const CheckpointOptions& options) {
  load_state(path, to_state(outs), options);
}

template <>
void load_into<void>(const std::string& path, const NamedViews& outs,
                     const CheckpointOptions& options) {
  load_state(path, to_state(outs), options);
}

}  // namespace shardmesh
