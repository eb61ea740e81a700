#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "shardmesh/checkpoint/folder.h"

/// The small files beside a model's weights: its config, its tokenizer and its code.
namespace shardmesh::checkpoint {

using Config = nlohmann::ordered_json;

/// Nothing if the folder has none. Throws InvalidArgument unless it is a JSON object.
std::optional<Config> read_config(const std::string& folder);

/// Each is on the disk, and appears at one stroke.
void write_small_file(const Folder& folder, std::string_view name, std::string_view content);
void write_config(const Folder& folder, const Config& config);

/// Copies those that `to` lacks.
void copy_model_files(const std::string& from, const Folder& to);

}  // namespace shardmesh::checkpoint
