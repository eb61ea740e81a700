// Exporting whole tensors, to a safetensors file or a Hugging Face folder.

#include <fnmatch.h>

#include <algorithm>

#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/checkpoint/hub/names.h"
#include "shardmesh/checkpoint/hub/quantizer.h"
#include "shardmesh/checkpoint/index.h"
#include "shardmesh/checkpoint/progress.h"
#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/checkpoint/transcribe.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace checkpoint {
namespace {

/// The tensors whole, in as few unnamed files as keep their order.
Catalog merged(const Catalog& from, std::optional<DType> dtype, std::int64_t max_file_bytes,
               const Quantizer* quantizer) {
  Catalog to{
      .format = Format::kSafetensors, .files = {{}}, .metadata = from.metadata, .stem = from.stem};
  // Those of torch.distributed.checkpoint say how the tensors were cut.
  std::erase_if(to.metadata, [](const auto& entry) { return entry.first.starts_with("DCP_"); });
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
    transcribe("export", "Exporting", from, to, options,
               [&](const auto& name, Range bytes, char* at) {
                 return quantizer != nullptr && quantizer->fetch(name, bytes, at);
               });
    // Codes without their config would load as weights, while the reverse fails to load at all.
    if (quantizer != nullptr) quantizer->write_model_files(folder);
    for (std::size_t f = 0; f < names.size(); ++f) {
      folder.rename(to.files[f].name, names[f]);
      to.files[f].name = names[f];
    }
    if (names.size() > 1) write_small_file(folder, weight_map_name(to.stem), write_weight_map(to));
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
bool is_exported_name(const std::string& name, const std::string& stem) {
  const std::string digits = "[0-9][0-9][0-9][0-9][0-9]";
  const std::string numbered = fmt::format("{0}-{1}-of-{1}", stem, digits);
  const auto fits = [&](const std::string& glob) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  };
  if (generation_of(name)) return name.starts_with(lone_file_name(stem)) || fits(numbered + '*');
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
      names.push_back(fmt::format("{}-{:05}-of-{:05}{}{}", to.stem, f, to.files.size(), mark,
                                  kSafetensorsSuffix));
    }
    return names;
  };
  std::vector<std::string> names = numbered("");
  // The earlier index needs its files until it is replaced.
  if (std::any_of(names.begin(), names.end(), is_present)) names = numbered('-' + new_generation());
  if (names.size() == 1) names = {lone_file_name(to.stem)};
  write_merged(folder, from, to, names, options, quantizer);

  // Readers prefer a lone file to an index, so with several files this is the stroke that counts.
  folder.remove(names.size() == 1 ? weight_map_name(to.stem) : lone_file_name(to.stem));
  folder.sync();
  folder.sweep([&](const std::string& name) {
    return is_exported_name(name, to.stem) && !std::binary_search(names.begin(), names.end(), name);
  });
}

void update_config(const Folder& folder, DType dtype, bool is_dequantised) {
  const auto config = read_config(folder.path());
  if (!config) return;
  JsonText::Members changes;
  if (is_dequantised) changes.emplace_back("quantization_config", JsonText());
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config->root().find(key) && size_of(dtype) > 1) changes.emplace_back(key, name(dtype));
  }
  const std::string text = config->root().with(changes);
  if (text != config->root().with({})) write_small_file(folder, kConfigName, text);
}

/// Keeps a copied config true to the weights. Of one that was there, it changes only what would
/// make them load wrongly.
void carry_model_files(const Catalog& from, const Catalog& to, const std::string& destination,
                       const CheckpointOptions& options) {
  const std::vector<std::string> names = list_folder(join_path(from.folder, "."));
  if (!std::ranges::binary_search(names, kConfigName)) return;
  const bool is_copied = !std::ranges::binary_search(list_folder(destination), kConfigName);
  const Folder folder(destination);
  copy_model_files(from.folder, folder);
  const auto has_codes = [](const Catalog& catalog) {
    return std::ranges::any_of(
        catalog.tensors, [&](const StoredTensor& t) { return !scales_of(catalog, t).empty(); });
  };
  const bool is_dequantised = has_codes(from) && !has_codes(to);
  try {
    if (options.dtype && (is_copied || is_dequantised))
      update_config(folder, *options.dtype, is_dequantised);
  } catch (const InvalidArgument& error) {
    warn(options,
         fmt::format("{}; it is left as it was, though the weights were cast", error.what()));
  }
  folder.sync();
}

/// Each model of a pipeline of diffusers goes to a subfolder of its own.
void export_pipeline(const Catalog& from, const std::string& destination,
                     const CheckpointOptions& options, std::int64_t max_file_bytes) {
  if (!options.select.empty() || !options.rename.empty()) {
    fail("export: {} is a pipeline, whose models keep their names; give one model's subfolder",
         quote_path(from.folder));
  }
  const Folder folder(destination);
  for (const std::string& name : list_folder(from.folder)) {
    const std::string part = join_path(from.folder, name);
    if (name.starts_with('.') || !is_folder(part)) continue;
    if (find_weights(list_folder(part))) {
      export_safetensors(part, join_path(destination, name), options, max_file_bytes);
    } else {
      copy_model_files(part, Folder(join_path(destination, name)));
    }
  }
  copy_model_files(from.folder, folder);
  folder.sync();
}

}  // namespace
}  // namespace checkpoint

using namespace checkpoint;  // NOLINT(google-build-using-namespace)

void export_safetensors(const std::string& path, const std::string& destination,
                        const CheckpointOptions& options, std::int64_t max_file_bytes) {
  constexpr std::string_view kOperation = "export";
  check_export(destination, max_file_bytes);
  const bool one_file = destination.ends_with(kSafetensorsSuffix);
  with_catalog(kOperation, path, options, /*with_values=*/false, [&](const Catalog& from) {
    if (from.is_pipeline && !one_file)
      return export_pipeline(from, destination, options, max_file_bytes);
    Catalog to = merged(from, options.dtype, one_file ? INT64_MAX : max_file_bytes, nullptr);
    if (!one_file) {
      export_folder(from, to, destination, options);
      return carry_model_files(from, to, destination, options);
    }
    const std::size_t name = destination.rfind('/') + 1;
    const Folder folder(name == 0 ? "." : destination.substr(0, name));
    write_merged(folder, from, to, {destination.substr(name)}, options);
  });
}

QuantizedExport export_quantized(const std::string& path, const std::string& destination,
                                 std::string_view kind, const QuantizedOptions& quantized,
                                 const CheckpointOptions& options, std::int64_t max_file_bytes) {
  check_export(destination, max_file_bytes);
  return with_catalog("export", path, options, /*with_values=*/false, [&](const Catalog& from) {
    Quantizer quantizer(from, destination, kind, quantized);
    Catalog to = merged(from, options.dtype, max_file_bytes, &quantizer);
    export_folder(from, to, destination, options, &quantizer);
    return quantizer.report();
  });
}

}  // namespace shardmesh
