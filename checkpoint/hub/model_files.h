#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "shardmesh/checkpoint/folder.h"
#include "shardmesh/core/json.h"

/// The small files beside a model's weights: its config, its tokenizer and its code.
namespace shardmesh::checkpoint {

/// Null if the folder has none. Throws InvalidArgument unless it is a JSON object.
std::unique_ptr<JsonDocument> read_config(const std::string& folder);

/// It is on the disk, and appears at one stroke.
void write_small_file(const Folder& folder, std::string_view name, std::string_view content);

/// Copies those that `to` lacks.
void copy_model_files(const std::string& from, const Folder& to);

}  // namespace shardmesh::checkpoint
