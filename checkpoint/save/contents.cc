#include "shardmesh/checkpoint/save/contents.h"

#include <algorithm>

#include "shardmesh/checkpoint/planes.h"
#include "shardmesh/checkpoint/save/draft.h"
#include "shardmesh/checkpoint/state/tree.h"
#include "shardmesh/checkpoint/state/values.h"
#include "shardmesh/checkpoint/team.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/tensor/whole.h"

namespace shardmesh::checkpoint {
namespace {

/// Cuts the first dimension that has an index for every process, or else the longest.
Layout layout_to_save(std::string_view operation, const View& view) {
  if (!view.mosaic()) return stored_layout(view.tensors()[0].layout(), view.shape());
  const Mesh hosts = hosts_of(operation, *Session::current(), view.tensors());
  const Dims& shape = view.shape();
  if (shape.empty()) return Layout::replicated(hosts, 0);
  const auto cut =
      std::ranges::max_element(shape, {}, [&](auto size) { return std::min(size, hosts.size()); });
  return Layout::batch_sharded(hosts, "client", std::ssize(shape), cut - shape.begin());
}

StoredValue to_value(const std::string& name, const Path& path, const State& leaf) {
  const auto* own = leaf.get_if<State::PerRank>();
  if (own == nullptr) return {name, path, encode_value(leaf)};
  const auto session = Session::current();
  const Client& self = session->clients()[session->self()];
  return {name,
          path,
          "",
          session->topology(/*with_gpus=*/false).size_of(self.job),
          {{self.task, encode_value(own->value())}}};
}

}  // namespace

Contents::Contents(std::string_view operation, const State& state) {
  for_each_leaf(operation, state, [&](const auto& name, const Path& path, const State& leaf) {
    if (const auto* view = leaf.get_if<View>()) {
      views.emplace(name, *view);
      return;
    }
    try {
      values.push_back(to_value(name, path, leaf));
    } catch (const InvalidArgument& error) {
      fail("{}: {}: {}", operation, quote(name), error.what());
    }
  });
}

std::vector<Mesh> Contents::meshes() const {
  std::vector<Mesh> all;
  for (const auto& entry : views) {
    for (const DTensor& tensor : entry.second.tensors()) all.push_back(tensor.layout().mesh());
  }
  return all;
}

NamedTensors Contents::to_tensors(std::string_view operation, const Streams& streams,
                                  Device& device) const {
  struct Batch {
    std::vector<std::string> names;
    std::vector<View> views;
    std::vector<Layout> layouts;
  };
  // By their processes. Each of those has the whole batch, and comes to it in the same order.
  std::map<std::vector<std::int32_t>, Batch> batches;
  NamedTensors tensors;
  const auto add = [&](const std::string& name, const View& view) {
    Layout layout = layout_to_save(operation, view);
    if (!view.mosaic() && layout == view.tensors()[0].layout()) {
      tensors.emplace_hint(tensors.end(), name, view.tensors()[0]);
      return;
    }
    Batch& batch = batches[callers_of(operation, {layout.mesh()}, {})];
    batch.names.push_back(name);
    batch.views.push_back(view);
    batch.layouts.push_back(std::move(layout));
  };
  for (const auto& [name, view] : views) {
    const Quantized* quantized = view.as_quantized();
    if (quantized == nullptr) {
      add(name, view);
      continue;
    }
    for (const auto& [stored, plane] : planes_to_save(name, *quantized, streams, device)) {
      if (stored != name && views.contains(stored)) {
        fail("{}: the scales of {} are stored as {}, which is also given; rename one", operation,
             quote(name), quote(stored));
      }
      add(stored, plane);
    }
  }
  for (const auto& entry : batches) {
    const Batch& batch = entry.second;
    const std::vector<DTensor> copies =
        device.relayout(batch.views, batch.layouts, {.streams = streams});
    for (std::size_t c = 0; c < copies.size(); ++c) tensors.emplace(batch.names[c], copies[c]);
  }
  return tensors;
}

}  // namespace shardmesh::checkpoint
