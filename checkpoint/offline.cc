// What is done with files alone: inspecting, verifying, resharding and exporting.

#include <fnmatch.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/draft.h"
#include "shardmesh/checkpoint/index.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/progress.h"
#include "shardmesh/checkpoint/quantizer.h"
#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/checkpoint/replacement.h"
#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/checkpoint/scales.h"
#include "shardmesh/checkpoint/writer.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace checkpoint {
namespace {

/// Returns `work(catalog)`, and starts the message of a CheckpointError with the operation.
template <class Work>
auto with_catalog(std::string_view operation, const std::string& path, Work work) {
  check_path(operation, path);
  try {
    return work(Catalog::open(path));
  } catch (const CheckpointError& error) {
    fail<CheckpointError>("{}: {}", operation, error.what());
  }
}

std::vector<std::size_t> all_files(const Catalog& catalog) {
  std::vector<std::size_t> files(catalog.files.size());
  std::iota(files.begin(), files.end(), 0);
  return files;
}

/// Writes all the files of `to`, whose tensors `from` has, through one buffer.
void transcribe(std::string_view operation, std::string_view label, const Catalog& from,
                Catalog& to, const CheckpointOptions& options, Quantizer* quantizer = nullptr) {
  const std::vector<std::size_t> files = all_files(to);
  Progress progress(label, bytes_in_files(to, files), options);
  Reader reader(from, [&](std::int64_t /*bytes*/) { progress.advance(0); });
  const auto buffer = allocate_pageable(kBatchBytes);
  const StoredTensor* current = nullptr;
  const StoredTensor* source = nullptr;
  std::optional<ShardFinder> finder;
  std::shared_ptr<const Scales> scales;
  const auto fetch = [&](std::span<Window> batch, std::int64_t /*buffer_bytes*/) {
    for (Window& window : batch) {
      const StoredTensor& tensor = to.tensors[window.tensor];
      char* const place = buffer.get() + window.place;
      window.data = place;
      if (quantizer != nullptr && quantizer->fetch(tensor.name, window.bytes, place)) continue;
      if (std::exchange(current, &tensor) != &tensor) {
        const Reading reading = reading_as(operation, from, tensor.name, tensor.dtype);
        scales = reading.scaling
                     ? std::make_shared<const Scales>(from, *reading.stored, *reading.scaling)
                     : nullptr;
        source = scales ? &scales->values() : reading.stored;
        finder.emplace(*source);
      }
      const Portion shard = Portion::dense(tensor.ranges(window.shard), tensor.dtype);
      std::vector<Read> reads = plan_reads(*source, *finder, shard);
      for (Read& read : reads) read.scales = scales;
      reader.add_window(reads, window.bytes, place);
    }
    reader.flush();
  };
  write_files(to, files, fetch, [&](std::int64_t bytes) { progress.advance(bytes); });
}

/// The tensors whole, in as few unnamed files as keep their order.
Catalog merged(const Catalog& from, std::optional<DType> dtype, std::int64_t max_file_bytes,
               const Quantizer* quantizer) {
  Catalog to{.format = Format::kSafetensors, .files = {{}}};
  std::int64_t filled = 0;
  for (const auto& entry : shapes_under("export", from, dtype)) {
    const std::string& name = entry.first;
    const Reading reading = reading_under("export", from, name, dtype);
    if (reading.dtype == DType::kComplex128) {
      fail("export: tensor {} is complex128, which safetensors lacks; save it as pairs of float64",
           quote(name));
    }
    // A weight and its scales stay in one file.
    std::vector<StoredTensor> parts =
        quantizer != nullptr ? quantizer->tensors_for(name) : std::vector<StoredTensor>();
    if (parts.empty())
      parts.push_back(StoredTensor::whole(name, reading.dtype, reading.shape(), {}));
    std::int64_t bytes = 0;
    for (const StoredTensor& part : parts) bytes += part.shard_bytes(0);
    if (filled > 0 && bytes > max_file_bytes - filled) {
      to.files.emplace_back();
      filled = 0;
    }
    filled += bytes;
    for (StoredTensor& part : parts)
      to.tensors.emplace_back(std::move(part)).shards[0].file = to.files.size() - 1;
  }
  to.sort_tensors();
  return to;
}

/// Writes the files as drafts, and gives them their `names` only when all are complete.
void write_merged(const Folder& folder, const Catalog& from, Catalog& to,
                  const std::vector<std::string>& names, const CheckpointOptions& options,
                  Quantizer* quantizer = nullptr) {
  const std::string generation = new_generation();
  to.folder = folder.path();
  for (std::size_t f = 0; f < names.size(); ++f)
    to.files[f].name = draft_name(names[f], generation);
  try {
    transcribe("export", "Exporting", from, to, options, quantizer);
    // Codes without their config would load as weights, while the reverse fails to load at all.
    if (quantizer != nullptr) quantizer->write_model_files(folder, generation);
    for (std::size_t f = 0; f < names.size(); ++f) {
      folder.rename(to.files[f].name, names[f]);
      to.files[f].name = names[f];
    }
    if (names.size() > 1) {
      const std::string draft = draft_name(kWeightMapName, generation);
      const File map = File::create(join_path(folder.path(), draft));
      map.write(0, write_weight_map(to));
      map.sync();
      folder.sync();
      folder.rename(draft, kWeightMapName);
    }
    folder.sync();
  } catch (...) {
    folder.sweep([&](const std::string& name) { return generation_of(name) == generation; });
    throw;
  }
}

void check_export(const std::string& destination, std::int64_t max_file_bytes) {
  check_path("export", destination);
  if (max_file_bytes <= 0)
    fail("export: max_file_bytes is {}; give a size above 0", max_file_bytes);
}

/// Whether an export to a folder could have made it. Variants such as "model.fp16..." are not.
bool is_exported_name(const std::string& name) {
  const std::string digits = "[0-9][0-9][0-9][0-9][0-9]";
  const std::string numbered = fmt::format("model-{0}-of-{0}", digits);
  const auto fits = [&](const std::string& glob) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  };
  if (generation_of(name)) return name.starts_with(kLoneFileName) || fits(numbered + '*');
  return fits(numbered + ".safetensors") || fits(numbered + "-????????????????.safetensors");
}

void export_folder(const Catalog& from, Catalog& to, const std::string& destination,
                   const CheckpointOptions& options, Quantizer* quantizer = nullptr) {
  Folder folder(destination);
  folder.lock();
  const std::vector<std::string> present = list_folder(destination);
  const auto is_present = [&](std::string_view name) {
    return std::binary_search(present.begin(), present.end(), name);
  };
  if (is_present(kIndexName)) {
    fail("export: {} holds a saved checkpoint, which would hide the export; choose another folder",
         quote_path(destination));
  }
  const auto numbered = [&](const std::string& mark) {
    std::vector<std::string> names;
    for (std::size_t f = 1; f <= to.files.size(); ++f) {
      names.push_back(
          fmt::format("model-{:05}-of-{:05}{}{}", f, to.files.size(), mark, kSafetensorsSuffix));
    }
    return names;
  };
  std::vector<std::string> names = numbered("");
  // The earlier index needs its files until it is replaced.
  if (std::any_of(names.begin(), names.end(), is_present)) names = numbered('-' + new_generation());
  if (names.size() == 1) names = {std::string(kLoneFileName)};
  write_merged(folder, from, to, names, options, quantizer);

  // Readers prefer a lone file to an index, so with several files this is the stroke that counts.
  folder.remove(names.size() == 1 ? kWeightMapName : kLoneFileName);
  folder.sync();
  folder.sweep([&](const std::string& name) {
    return is_exported_name(name) && !std::binary_search(names.begin(), names.end(), name);
  });
}

}  // namespace
}  // namespace checkpoint

using namespace checkpoint;  // NOLINT(google-build-using-namespace)

CheckpointInfo inspect_checkpoint(const std::string& path) {
  return with_catalog("inspect", path, [](const Catalog& catalog) {
    CheckpointInfo info{catalog.format == Format::kShardmesh     ? "shardmesh"
                        : catalog.format == Format::kSafetensors ? "safetensors"
                                                                 : "huggingface",
                        catalog.has_checksums()};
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
  return with_catalog("verify", path, [&](const Catalog& catalog) {
    if (!catalog.has_checksums()) return std::vector<std::string>();
    Progress progress("Verifying", bytes_in_files(catalog, all_files(catalog)), options);
    return Reader(catalog, [&](std::int64_t bytes) { progress.advance(bytes); }).verify();
  });
}

void reshard_checkpoint(const std::string& path, const std::string& directory, const Rules& rules,
                        const CheckpointOptions& options) {
  constexpr std::string_view kOperation = "reshard";
  check_save_path(kOperation, directory);
  with_catalog(kOperation, path, [&](const Catalog& from) {
    std::unordered_map<Mesh, Placement> placements;
    for (const Mesh& mesh : rules.meshes()) {
      placements.emplace(mesh, Placement(std::vector<Slot>(mesh.num_positions())));
    }
    std::vector<Placed> placed;
    for (const auto& [name, layout] :
         rules.apply(kOperation, shapes_under(kOperation, from, options.dtype))) {
      const Reading reading = reading_under(kOperation, from, name, options.dtype);
      layout.check_shape(fmt::format("{}: tensor {}", kOperation, quote(name)), reading.shape());
      placed.push_back(
          {name, reading.dtype, reading.shape(), layout, placements.at(layout.mesh())});
    }
    if (placed.empty()) fail("{}: the rules keep no tensor; check their patterns", kOperation);
    Draft draft(placed);
    Replacement replacement(directory);
    draft.place_in(directory, replacement.generation());
    transcribe(kOperation, "Resharding", from, draft.catalog, options);
    replacement.commit(draft.catalog, [] {});
  });
}

void export_safetensors(const std::string& path, const std::string& destination,
                        const CheckpointOptions& options, std::int64_t max_file_bytes) {
  constexpr std::string_view kOperation = "export";
  check_export(destination, max_file_bytes);
  const bool one_file = destination.ends_with(kSafetensorsSuffix);
  with_catalog(kOperation, path, [&](const Catalog& from) {
    Catalog to = merged(from, options.dtype, one_file ? INT64_MAX : max_file_bytes, nullptr);
    if (!one_file) return export_folder(from, to, destination, options);
    const std::size_t name = destination.rfind('/') + 1;
    const Folder folder(name == 0 ? "." : destination.substr(0, name));
    write_merged(folder, from, to, {destination.substr(name)}, options);
  });
}

QuantizedExport export_quantized(const std::string& path, const std::string& destination,
                                 std::string_view kind, const QuantizedOptions& quantized,
                                 const CheckpointOptions& options, std::int64_t max_file_bytes) {
  check_export(destination, max_file_bytes);
  return with_catalog("export", path, [&](const Catalog& from) {
    Quantizer quantizer(from, destination, kind, quantized);
    Catalog to = merged(from, options.dtype, max_file_bytes, &quantizer);
    export_folder(from, to, destination, options, &quantizer);
    return quantizer.report();
  });
}

}  // namespace shardmesh
