#include "shardmesh/core/replace_file.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

namespace shardmesh {

std::error_code write_through(const std::string& path, std::string_view content, bool durable) {
  std::FILE* const file = std::fopen(path.c_str(), "wbe");
  const bool written = file != nullptr &&
                       std::fwrite(content.data(), 1, content.size(), file) == content.size() &&
                       std::fflush(file) == 0 && (!durable || fsync(fileno(file)) == 0);
  int cause = written ? 0 : errno;
  if (file != nullptr && std::fclose(file) != 0 && written) cause = errno;
  return {cause, std::generic_category()};
}

std::error_code replace_file(const std::string& path, std::string_view content,
                             const ReplaceOptions& options) {
  std::filesystem::path draft = options.draft;
  if (draft.empty()) {
    draft = path;
    draft.replace_filename(fmt::format(".{}.{}.partial", draft.filename().string(), getpid()));
  }
  std::error_code error = write_through(draft, content, options.durable);
  if (!error) std::filesystem::rename(draft, path, error);
  if (error) unlink(draft.c_str());
  return error;
}

}  // namespace shardmesh
