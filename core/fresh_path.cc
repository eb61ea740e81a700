#include "shardmesh/core/fresh_path.h"

#include <dirent.h>

#include <filesystem>

namespace shardmesh {

void refresh_folder(const std::string& folder) {
  if (DIR* opened = opendir(folder.c_str())) closedir(opened);
}

void refresh_path(const std::string& path) {
  std::filesystem::path folder = ".";
  for (const std::filesystem::path& part : std::filesystem::path(path)) {
    if (!part.is_absolute()) refresh_folder(folder);
    folder /= part;
  }
}

}  // namespace shardmesh
