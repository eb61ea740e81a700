// save, in three steps: the leader prepares the folder, all write their files, the leader commits.

#include <algorithm>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/checkpoint/copies.h"
#include "shardmesh/checkpoint/draft.h"
#include "shardmesh/checkpoint/index.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/planes.h"
#include "shardmesh/checkpoint/progress.h"
#include "shardmesh/checkpoint/replacement.h"
#include "shardmesh/checkpoint/staging.h"
#include "shardmesh/checkpoint/team.h"
#include "shardmesh/checkpoint/writer.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/tensor/whole.h"

namespace shardmesh {
namespace checkpoint {
namespace {

constexpr std::string_view kOperation = "save";

Team team_for(const NamedTensors& tensors, const CheckpointOptions& options) {
  const auto session = Session::current();
  std::vector<Mesh> meshes;
  std::vector<std::string> names;
  Hasher hasher;
  hasher.add(options.dtype ? static_cast<int>(*options.dtype) : -1);
  for (const auto& [name, tensor] : tensors) {
    const Layout& layout = tensor.layout();
    meshes.push_back(layout.mesh());
    names.push_back(quote(name));
    hasher.add_text(name).add(tensor.dtype()).add_all(tensor.shape()).add(layout.portable_hash());
    hasher.add(session->bind(kOperation, layout.mesh())->placement.hash());
  }
  const auto& [name, first] = *tensors.begin();
  return {std::string(kOperation), meshes, hasher.value(),
          fmt::format("{} tensors, the first {} {} in {}", tensors.size(), quote(name),
                      to_string(first.shape()), first.layout().summary()),
          std::move(names)};
}

Draft draft_for(const Session& session, const NamedTensors& tensors,
                const CheckpointOptions& options) {
  Catalog given;
  for (const auto& [name, tensor] : tensors) given.tensors.push_back({name, tensor.dtype()});
  std::vector<Placed> placed;
  for (const auto& [name, tensor] : tensors) {
    check_tensor_name(kOperation, name);
    const StoredTensor& entry = given.tensors[placed.size()];
    const DType cast = dtype_under(kOperation, given, entry, options.dtype);
    placed.push_back({name, scales_of(given, entry).empty() ? cast : entry.dtype, tensor.shape(),
                      tensor.layout(),
                      session.bind(kOperation, tensor.layout().mesh())->placement});
  }
  return Draft(placed);
}

/// Stages of a pipeline that each save their own tensors to one folder would replace each other's.
void check_nothing_is_dropped(const std::string& directory, const NamedTensors& tensors) {
  Catalog earlier;
  try {
    earlier = Catalog::open(join_path(directory, kIndexName));
  } catch (const CheckpointError&) {
    return;  // There is nothing that could be lost.
  }
  for (const StoredTensor& tensor : earlier.tensors) {
    if (tensors.contains(tensor.name)) continue;
    fail(
        "{}: only some of the job's ranks are saving, and would erase tensor {} from {}; give "
        "every rank all the tensors (see empty), use another folder, or remove this one first",
        kOperation, quote(tensor.name), quote_path(directory));
  }
}

/// Cuts the first dimension that has an index for every process, or else the longest.
Layout layout_to_save(const View& view) {
  const Mesh hosts = hosts_of(kOperation, *Session::current(), view.tensors());
  const Dims& shape = view.shape();
  if (shape.empty()) return Layout::replicated(hosts, 0);
  const auto cut =
      std::ranges::max_element(shape, {}, [&](auto size) { return std::min(size, hosts.size()); });
  return Layout::batch_sharded(hosts, "client", std::ssize(shape), cut - shape.begin());
}

/// The tensors in order, each in its stored layout.
std::vector<DTensor> resolve(const NamedTensors& tensors, const Streams& streams, Device& device) {
  std::vector<DTensor> all;
  std::vector<std::size_t> places;
  std::vector<DTensor> others;
  std::vector<Layout> targets;
  for (const auto& entry : tensors) {
    const DTensor& tensor = all.emplace_back(entry.second);
    const Layout target = stored_layout(tensor.layout(), tensor.shape());
    if (target == tensor.layout()) continue;
    places.push_back(all.size() - 1);
    others.push_back(tensor);
    targets.push_back(target);
  }
  if (others.empty()) return all;
  const std::vector<DTensor> moved = device.relayout(others, targets, {.streams = streams});
  for (std::size_t m = 0; m < moved.size(); ++m) all[places[m]] = moved[m];
  return all;
}

/// Fetches windows from components: in place if they are dense and on the host, and else by a copy.
class ComponentSource {
 public:
  ComponentSource(const Session& session, const Draft& draft, std::vector<DTensor> tensors,
                  const Streams& streams)
      : draft_(draft),
        tensors_(std::move(tensors)),
        queues_(queues_for(kOperation, tensors_, streams, Access::kRead)),
        staging_(session, queues_) {}

  void fetch(std::span<Window> batch, std::int64_t buffer_bytes) {
    char* buffer = nullptr;
    for (Window& window : batch) {
      const DTensor& tensor = tensors_[window.tensor];
      const StoredTensor& stored = draft_.catalog.tensors[window.tensor];
      const std::int64_t position = draft_.positions[window.tensor][window.shard];
      const Tensor component = component_at(window.tensor, position);
      const Portion held{tensor.layout().shard_ranges(tensor.shape(), position), tensor.dtype(),
                         component.strides()};
      std::vector<BoxOp> parts;
      for (const BoxOp& copy :
           copies_between(held, Portion::dense(stored.ranges(window.shard), stored.dtype))) {
        append_window(copy, CopyEnd::kDestination, window.bytes, parts);
      }
      const char* from = static_cast<const char*>(component.data());
      if (!component.memory().is_gpu() && is_one_run(parts)) {
        window.data = from + parts[0].sources[0].address.offset;
        continue;
      }
      if (buffer == nullptr) buffer = staging_.reserve(buffer_bytes);
      staging_.copy(std::move(parts), from, buffer + window.place, component.memory());
      window.data = buffer + window.place;
    }
    staging_.wait();
  }

 private:
  Tensor component_at(std::size_t t, std::int64_t position) const {
    const DTensor& tensor = tensors_[t];
    for (std::size_t c = 0; c < tensor.num_components(); ++c) {
      if (tensor.position(c) == position) return tensor.component(c);
    }
    fail("{}: tensor {} lacks its component at position {}; make tensors after initialize",
         kOperation, quote(draft_.catalog.tensors[t].name), position);
  }

  const Draft& draft_;
  std::vector<DTensor> tensors_;
  Queues queues_;
  Staging staging_;
};

/// Calls `visit(process, bytes)` on each field that the writer of a file filled in.
template <class Visit>
void for_each_record(Draft& draft, Visit visit) {
  const auto field = [&](std::size_t file, auto* values, std::size_t count) {
    visit(draft.writers[file], std::span(reinterpret_cast<char*>(values), count * sizeof(*values)));
  };
  for (std::size_t f = 0; f < draft.writers.size(); ++f) {
    StoredFile& file = draft.catalog.files[f];
    field(f, &file.bytes, 1);
    field(f, &file.header_bytes, 1);
    field(f, &file.header_checksum, 1);
  }
  for (StoredTensor& tensor : draft.catalog.tensors) {
    for (StoredShard& shard : tensor.shards) {
      field(shard.file, &shard.offset, 1);
      field(shard.file, shard.checksums.data(), shard.checksums.size());
    }
  }
}

std::string own_records(Draft& draft, std::int32_t self) {
  std::string bytes;
  for_each_record(draft, [&](std::int32_t process, std::span<char> field) {
    if (process == self) bytes.append(field.begin(), field.end());
  });
  return bytes;
}

void merge_records(Draft& draft, const Team& team, const std::vector<std::string>& records) {
  for (StoredTensor& tensor : draft.catalog.tensors) {
    for (std::size_t s = 0; s < tensor.shards.size(); ++s) {
      tensor.shards[s].checksums.resize(ceil_div(tensor.shard_bytes(s), kChunkBytes));
    }
  }
  std::map<std::int32_t, std::string_view> unread;
  for (std::size_t m = 0; m < records.size(); ++m) unread[team.members()[m]] = records[m];
  for_each_record(draft, [&](std::int32_t process, std::span<char> field) {
    std::string_view& rest = unread.at(process);
    if (rest.size() < field.size()) {
      fail("{}: process {} wrote other shards than it should; give all ranks the same tensors",
           kOperation, process);
    }
    rest.remove_prefix(rest.copy(field.data(), field.size()));
  });
}

}  // namespace
}  // namespace checkpoint

void save(const std::string& directory, const NamedTensors& tensors,
          const CheckpointOptions& options, Device& device) {
  using namespace checkpoint;  // NOLINT(google-build-using-namespace)
  if (tensors.empty()) {
    fail("{}: there are no tensors, so it would only erase {}; give at least one", kOperation,
         quote_path(directory));
  }
  Team team = team_for(tensors, options);
  if (!team.is_member()) return;
  const Session& session = team.session();

  std::optional<Draft> draft;
  std::optional<Replacement> replacement;
  const std::string generation = team.broadcast([&] {
    check_save_path(kOperation, directory);
    draft.emplace(draft_for(session, tensors, options));
    if (!team.is_leader()) return std::string();
    replacement.emplace(directory);
    if (team.members().size() < session.clients().size()) {
      check_nothing_is_dropped(directory, tensors);
    }
    return replacement->generation();
  });

  const std::vector<std::string> records = team.gather([&] {
    ComponentSource source(session, *draft, resolve(tensors, options.streams, device),
                           options.streams);
    Replacement::check_shared(directory, generation);
    draft->place_in(directory, generation);
    const std::vector<std::size_t> files = draft->files_of(session.self());
    Progress progress("Saving", bytes_in_files(draft->catalog, files), options, team.is_leader());
    write_files(
        draft->catalog, files,
        [&](std::span<Window> batch, std::int64_t bytes) { source.fetch(batch, bytes); },
        [&](std::int64_t bytes) {
          progress.advance(bytes);
          team.keep_alive();
        });
    session.await_agreement();  // Until then, what earlier GPU exchanges delivered may be garbage.
    return own_records(*draft, session.self());
  });

  team.gather([&] {
    if (team.is_leader()) {
      merge_records(*draft, team, records);
      replacement->commit(draft->catalog, [&] { team.keep_alive(); });
    }
    replacement.reset();  // Another member may be next to lock the folder.
    return "";
  });
}

template <>
void save<void>(const std::string& directory, const NamedViews& views,
                const CheckpointOptions& options, Device& device) {
  using namespace checkpoint;  // NOLINT(google-build-using-namespace)
  NamedTensors tensors;
  std::vector<std::string> names;
  std::vector<View> copied;
  std::vector<Layout> layouts;
  for (const auto& [name, view] : views) {
    if (const Quantized* quantized = view.as_quantized()) {
      for (auto& [stored, plane] : planes_to_save(name, *quantized, options.streams, device)) {
        if ((stored != name && views.contains(stored)) || !tensors.emplace(stored, plane).second) {
          fail("{}: the scales of {} are stored as {}, which is also given; rename one", kOperation,
               quote(name), quote(stored));
        }
      }
      continue;
    }
    if (!view.mosaic()) {
      tensors.emplace_hint(tensors.end(), name, view.tensors()[0]);
      continue;
    }
    names.push_back(name);
    copied.push_back(view);
    layouts.push_back(layout_to_save(view));
  }
  if (!copied.empty()) {
    const std::vector<DTensor> copies =
        device.relayout(copied, layouts, {.streams = options.streams});
    for (std::size_t c = 0; c < copies.size(); ++c) tensors.emplace(names[c], copies[c]);
  }
  save(directory, tensors, options, device);
}

}  // namespace shardmesh
