#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// The names of the files in Hugging Face folders.
namespace shardmesh::checkpoint {

/// What the names of the weights start with, for transformers and for diffusers.
inline constexpr std::array<std::string_view, 2> kStems = {"model", "diffusion_pytorch_model"};
inline constexpr std::string_view kConfigName = "config.json";
/// It marks a pipeline of diffusers, whose models are in subfolders.
inline constexpr std::string_view kPipelineName = "model_index.json";

/// The only file, where there is just one.
inline std::string lone_file_name(std::string_view stem) {
  return std::string(stem) + ".safetensors";
}
inline std::string weight_map_name(std::string_view stem) {
  return lone_file_name(stem) + ".index.json";
}

/// The file that stands for the weights among a folder's sorted names. As transformers does, it
/// prefers a lone file.
inline std::optional<std::string> find_weights(const std::vector<std::string>& names) {
  for (const std::string_view stem : kStems) {
    for (const std::string& name : {lone_file_name(stem), weight_map_name(stem)}) {
      if (std::binary_search(names.begin(), names.end(), name)) return name;
    }
  }
  return std::nullopt;
}

}  // namespace shardmesh::checkpoint
