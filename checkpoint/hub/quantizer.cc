#include "shardmesh/checkpoint/hub/quantizer.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>

#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/checkpoint/hub/names.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/quantize/kernel.h"
#include "shardmesh/quantize/rule.h"

namespace shardmesh::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWeightSuffix = ".weight";
constexpr std::int64_t kBandElements = std::int64_t{8} << 20;

/// A file does not say which weights are those of linear layers, so their names must. Embeddings,
/// output heads and routers have other names, and GPT-2's `c_proj` is no linear layer.
constexpr std::array kLinearLayers = {"*_proj", "*_proj_*", "w[123]",  "w[qkvo]",
                                      "fc[12]", "dense",    "dense_*", "query_key_value"};

std::string module_of(const std::string& weight) {
  return weight.substr(0, weight.size() - kWeightSuffix.size());
}

bool is_linear(const StoredTensor& weight) {
  const std::string module = module_of(weight.name);
  const std::string last = module.substr(module.rfind('.') + 1);
  const auto fits = [&](const char* glob) { return fnmatch(glob, last.c_str(), 0) == 0; };
  return weight.shape.size() == 2 && is_float(weight.dtype) && num_elements(weight.shape) > 0 &&
         last != "c_proj" && std::ranges::any_of(kLinearLayers, fits);
}

bool divides(const BlockShape& block, const StoredTensor& weight) {
  return weight.shape[0] % block[0] == 0 && weight.shape[1] % block[1] == 0;
}

std::unique_ptr<JsonDocument> find_config(const Catalog& from, const std::string& destination) {
  for (const std::string& folder : {from.folder, destination}) {
    if (auto config = read_config(folder)) return config;
  }
  fail(
      "export: a quantised model needs its {}, and there is none beside the weights; copy it into "
      "{} first",
      kConfigName, quote_path(destination));
}

}  // namespace

Quantizer::Quantizer(const Catalog& from, const std::string& destination, std::string_view kind,
                     const QuantizedOptions& options)
    : from_(from), format_(QuantizedFormat::of("export", kind, options)) {
  if (format_.kind != QuantizedKind::kFp8 || format_.scale_dtype != DType::kFloat32 ||
      std::ranges::min(format_.block) == kWholeSide || format_.segments != FusedParts{}) {
    fail(
        "export: a model's folder can only be fp8, with blocks such as (128, 128) and float32 "
        "scales, not {}",
        format_.to_string());
  }
  if (destination.ends_with(".safetensors"))
    fail("export: a quantised model needs its {}, so give a folder and not {}", kConfigName,
         quote_path(destination));
  if (std::error_code ignored; fs::equivalent(join_path(from.folder, "."), destination, ignored))
    fail("export: quantising into {} would erase the weights there; choose another folder",
         quote_path(destination));
  const auto config = find_config(from, destination);
  choose_weights(options.block.has_value());

  // A tied output head has no weight of its own.
  std::vector<std::string> modules = {"lm_head"};
  for (const std::string& name : report_.kept) {
    if (module_of(name) != modules[0]) modules.push_back(module_of(name));
  }
  const JsonText description =
      JsonText::object({{"quant_method", "fp8"},
                        {"fmt", "e4m3"},
                        {"activation_scheme", "dynamic"},
                        {"weight_block_size", Dims{format_.block[0], format_.block[1]}},
                        {"modules_to_not_convert", modules}});
  config_ = config->root().with({{"quantization_config", description}});
}

void Quantizer::choose_weights(bool block_is_given) {
  std::vector<const StoredTensor*> weights;
  for (const StoredTensor& tensor : from_.tensors) {
    if (!scales_of(from_, tensor).empty()) {
      fail(
          "export: tensor {} is quantised already; export it with a dtype first, and quantise that",
          quote(tensor.name));
    }
    if (tensor.name.ends_with(kWeightSuffix) && tensor.shape.size() >= 2)
      weights.push_back(&tensor);
  }
  // transformers cannot dequantise short blocks.
  for (const std::int64_t side : {128, 64, 32, 16}) {
    const auto fits = [&](const StoredTensor* weight) {
      return !is_linear(*weight) || divides({side, side}, *weight);
    };
    if (block_is_given || !std::ranges::all_of(weights, fits)) continue;
    format_.block = {side, side};
    break;
  }
  report_.block = format_.block;
  for (const StoredTensor* weight : weights)
    (is_linear(*weight) && divides(format_.block, *weight) ? report_.quantized : report_.kept)
        .push_back(weight->name);
  if (report_.quantized.empty()) {
    fail(
        "export: there is no weight to quantise: none is a matrix that block={} divides, with the "
        "name "
        "of a linear layer, such as 'q_proj.weight'",
        block_to_string(format_.block));
  }
}

std::vector<StoredTensor> Quantizer::tensors_for(const std::string& name) const {
  if (!std::ranges::binary_search(report_.quantized, name)) return {};
  const Dims& shape = from_.find(name)->shape;
  const std::string scales = name + std::string(kBlockScaleSuffix);
  if (from_.find(scales) != nullptr)
    fail("export: the scales of {} need the name {}, which is taken", quote(name), quote(scales));
  return {
      StoredTensor::whole(name, format_.code_dtype(), shape, {}),
      StoredTensor::whole(scales, format_.scale_dtype, quantize::scales_shape(shape, format_), {})};
}

bool Quantizer::fetch(const std::string& name, Range bytes, char* to) {
  const bool scales = name.ends_with(kBlockScaleSuffix);
  const std::string weight = name.substr(0, name.size() - (scales ? kBlockScaleSuffix.size() : 0));
  if (!std::ranges::binary_search(report_.quantized, weight)) return false;
  if (scales ? !scales_.contains(name) : current_ != from_.find(weight))
    quantize(*from_.find(weight));
  std::memcpy(to, (scales ? scales_[name] : codes_).data() + bytes.start, bytes.size());
  return true;
}

void Quantizer::quantize(const StoredTensor& weight) {
  constexpr std::int64_t kFloat = sizeof(float);
  const auto [block_rows, block_columns] = format_.block;
  const std::int64_t columns = weight.shape[1];
  const std::int64_t across = columns / block_columns;
  std::vector<std::byte>& scales = scales_[weight.name + std::string(kBlockScaleSuffix)];
  scales.resize(weight.shape[0] / block_rows * across * kFloat);
  codes_.resize(num_elements(weight.shape));
  current_ = &weight;

  const std::int64_t band = round_up(ceil_div(kBandElements, columns), block_rows);
  std::vector<std::byte> values(std::min(band, weight.shape[0]) * columns * kFloat);
  for (std::int64_t top = 0; top < weight.shape[0]; top += band) {
    const std::int64_t rows = std::min(band, weight.shape[0] - top);
    read_dense(from_, weight, {{{top, top + rows}}, {{0, columns}}}, DType::kFloat32,
               values.data());
    const quantize::Task task{
        .work = quantize::Work::kEncode,
        .rule = quantize::rule_of(format_),
        .dtype = DType::kFloat32,
        .rows = rows,
        .columns = columns,
        .block_rows = block_rows,
        .block_columns = block_columns,
        .values = {values.data(), columns * kFloat, kFloat, 0, rows, 0, columns},
        .num_code_ports = 1,
        .num_scale_ports = 1};
    const quantize::Port code_port{&codes_[top * columns], columns, 1, 0, rows, 0, columns};
    const quantize::Port scale_port{&scales[top / block_rows * across * kFloat],
                                    across * kFloat,
                                    kFloat,
                                    0,
                                    rows / block_rows,
                                    0,
                                    across};
    quantize::cpu_kernel({{task}, {code_port, scale_port}})->run(nullptr);
  }
}

void Quantizer::write_model_files(const Folder& folder) const {
  write_small_file(folder, kConfigName, config_);
  copy_model_files(from_.folder, folder);
}

}  // namespace shardmesh::checkpoint
