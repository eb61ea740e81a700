// Inspecting, verifying and resharding, from files alone.

#include <unordered_map>

#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/checkpoint/dcp/dcp.h"
#include "shardmesh/checkpoint/progress.h"
#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/checkpoint/replacement.h"
#include "shardmesh/checkpoint/save/draft.h"
#include "shardmesh/checkpoint/state/values.h"
#include "shardmesh/checkpoint/transcribe.h"
#include "shardmesh/checkpoint/writer.h"
#include "shardmesh/core/text.h"

namespace shardmesh {

using namespace checkpoint;  // NOLINT(google-build-using-namespace)

CheckpointInfo inspect_checkpoint(const std::string& path) { return inspect_checkpoint(path, {}); }

CheckpointInfo inspect_checkpoint(const std::string& path, const CheckpointOptions& options) {
  return with_catalog("inspect", path, options, /*with_values=*/true, [](const Catalog& catalog) {
    constexpr std::array kFormats = {"shardmesh", "safetensors", "huggingface", "dcp"};
    CheckpointInfo info{kFormats.at(static_cast<std::size_t>(catalog.format)),
                        catalog.has_checksums()};
    for (const StoredValue& value : catalog.values) info.values.push_back(value.name);
    for (const StoredTensor& t : catalog.tensors) {
      info.tensors[t.name] = {
          t.shape,
          t.dtype,
          t.layout,
          std::ssize(t.shards),
          t.foreign ? t.foreign->dtype : std::string(name(t.dtype)),
          t.foreign ? t.foreign->bytes : num_elements(t.shape) * size_of(t.dtype)};
    }
    for (const StoredFile& file : catalog.files) info.files.push_back({file.name, file.bytes});
    return info;
  });
}

std::vector<std::string> verify_checkpoint(const std::string& path,
                                           const CheckpointOptions& options) {
  return with_catalog("verify", path, {}, /*with_values=*/false, [&](const Catalog& catalog) {
    if (!catalog.has_checksums()) return std::vector<std::string>();
    const std::int64_t values = catalog.values_file ? catalog.values_file->shard_bytes(0) : 0;
    Progress progress("Verifying", bytes_in_files(catalog, all_files(catalog)) + values, options);
    return Reader(catalog, [&](std::int64_t bytes) { progress.advance(bytes); }).verify();
  });
}

void reshard_checkpoint(const std::string& path, const std::string& directory, const Rules& rules,
                        const CheckpointOptions& options) {
  constexpr std::string_view kOperation = "reshard";
  check_save_path(kOperation, directory);
  with_catalog(kOperation, path, options, /*with_values=*/true, [&](const Catalog& from) {
    std::unordered_map<Mesh, Placement> placements;
    for (const Mesh& mesh : rules.meshes()) {
      placements.emplace(mesh, Placement(std::vector<Slot>(mesh.num_positions())));
    }
    std::vector<Placed> placed;
    std::vector<std::pair<std::string, std::string>> ties;
    std::map<std::pair<std::size_t, std::int64_t>, std::size_t> by_place;
    for (const auto& [name, layout] :
         rules.apply(kOperation, shapes_under(kOperation, from, options.dtype))) {
      const Reading reading = reading_under(kOperation, from, name, options.dtype);
      layout.check_shape(fmt::format("{}: tensor {}", kOperation, quote(name)), reading.shape());
      const StoredShard& first = reading.stored->shards[0];
      const auto [other, is_new] =
          by_place.emplace(std::pair(first.file, first.offset), placed.size());
      if (!is_new && !reading.scaling) {
        const Placed& earlier = placed[other->second];
        if (earlier.layout == layout && earlier.dtype == reading.dtype &&
            find_stored(from, earlier.name)->is_tied_to(*reading.stored)) {
          ties.emplace_back(name, earlier.name);
          continue;
        }
      }
      placed.push_back(
          {name, reading.dtype, reading.shape(), layout, placements.at(layout.mesh())});
    }
    if (placed.empty()) fail("{}: the rules keep no tensor; check their patterns", kOperation);
    Draft draft(placed);
    draft.catalog.values = from.values;
    for (StoredValue& value : draft.catalog.values) {
      if (value.archive) value.encoded = encode_value(dcp::read_value(from, value));
    }
    Replacement replacement(directory);
    draft.place_in(directory, replacement.generation());
    transcribe(kOperation, "Resharding", from, draft.catalog, options);
    add_ties(draft.catalog, ties);
    write_values(draft.catalog, next_file_number(draft.catalog), replacement.generation());
    replacement.commit(draft.catalog, [] {});
  });
}

}  // namespace shardmesh
