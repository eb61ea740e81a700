#include "shardmesh/cli/files.h"

#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include "shardmesh/cli/command.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/replace_file.h"
#include "shardmesh/core/text.h"

namespace shardmesh::cli {
namespace {

struct Closer {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};

using OpenFile = std::unique_ptr<std::FILE, Closer>;

std::string read_all(std::FILE* stream, const std::string& name) {
  const auto check_length = [&](std::size_t length) {
    if (length <= limits::kTextBytes) return;
    fail("{} is longer than the limit of {}", name, format_bytes(limits::kTextBytes));
  };
  std::string text;
  struct stat status {};
  if (fstat(fileno(stream), &status) == 0 && S_ISREG(status.st_mode)) {
    check_length(status.st_size);
    text.reserve(status.st_size);
  }
  std::array<char, 1 << 16> buffer{};
  while (const std::size_t count = std::fread(buffer.data(), 1, buffer.size(), stream)) {
    check_length(text.size() + count);
    // Each step of growth would hold the text twice, while pages that stay unused cost nothing.
    if (!text.empty() && text.size() + count > text.capacity()) text.reserve(limits::kTextBytes);
    text.append(buffer.data(), count);
  }
  if (std::ferror(stream) != 0) fail("cannot read {}: {}", name, std::strerror(errno));
  return text;
}

}  // namespace

std::string load(const std::string& value) {
  if (value == "-") {
    if (std::feof(stdin) != 0)
      throw UsageError("only one argument can be '-'; use @FILE for others");
    return read_all(stdin, "standard input");
  }
  if (!value.starts_with('@')) return value;
  const std::string path = value.substr(1);
  const OpenFile file(std::fopen(path.c_str(), "rb"));
  if (!file) fail("cannot read {}: {}", quote(path), std::strerror(errno));
  return read_all(file.get(), quote(path));
}

void write_file(const std::string& path, std::string_view content) {
  namespace fs = std::filesystem;
  if (path == "-") return Console::print(content);
  // A link, a pipe or a device must be written through, not replaced.
  std::error_code unknown;
  const fs::file_status status = fs::symlink_status(path, unknown);
  const bool in_place = fs::exists(status) && !fs::is_regular_file(status);
  if (const auto error = in_place ? write_through(path, content) : replace_file(path, content))
    fail("cannot write {}: {}", quote(path), error.message());
}

}  // namespace shardmesh::cli
