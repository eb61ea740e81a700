#include "shardmesh/checkpoint/hub/model_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/file.h"
#include "shardmesh/checkpoint/hub/names.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/replace_file.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

constexpr std::array kModelFiles = {"*.json",     "*.txt",   "*.model", "*.spm",   "*.codes",
                                    "*.tiktoken", "*.jinja", "*.py",    "LICENSE*"};

bool is_model_file(const std::string& name) {
  const auto fits = [&](const char* glob) { return fnmatch(glob, name.c_str(), 0) == 0; };
  return std::ranges::any_of(kModelFiles, fits) && !fits("*.index.*json");
}

std::string read_file(const std::string& path) {
  const File file = File::open(path);
  return file.read({0, file.size()});
}

}  // namespace

std::unique_ptr<JsonDocument> read_config(const std::string& folder) {
  const std::string path = join_path(folder, kConfigName);
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) return nullptr;
  try {
    auto config = std::make_unique<JsonDocument>(decode_text(read_file(path)));
    if (config->root().kind() == JsonValue::Kind::kObject) return config;
  } catch (const ParseError& error) {
    fail("export: {} is not valid JSON: {}", quote_path(path), error.what());
  }
  fail("export: {} is not a JSON object; give the model's own", quote_path(path));
}

void write_small_file(const Folder& folder, std::string_view name, std::string_view content) {
  const std::string path = join_path(folder.path(), name);
  const std::string draft = join_path(folder.path(), draft_name(name, new_generation()));
  folder.sync();  // What it refers to must be there first.
  if (const std::error_code error = replace_file(path, content, {.draft = draft, .durable = true}))
    fail<CheckpointError>("cannot write {}: {}", quote_path(path), error.message());
}

void copy_model_files(const std::string& from, const Folder& to) {
  const std::vector<std::string> present = list_folder(to.path());
  for (const std::string& name : list_folder(join_path(from, "."))) {
    const std::string path = join_path(from, name);
    if (is_model_file(name) && !is_folder(path) && !std::ranges::binary_search(present, name))
      write_small_file(to, name, read_file(path));
  }
}

}  // namespace shardmesh::checkpoint
