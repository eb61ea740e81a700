#include "shardmesh/checkpoint/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/file.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/core/fail.h"

namespace shardmesh::checkpoint {
namespace {

constexpr std::size_t kGenerationDigits = 16;
constexpr std::string_view kShardPrefix = "shard-";
constexpr std::string_view kDraftSuffix = ".partial";

int open_folder(const std::string& path) {
  return open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

void create_folder(const std::string& path) {
  const std::size_t slash = path.rfind('/', path.find_last_not_of('/'));
  const Folder parent(slash == std::string::npos ? "." : path.substr(0, slash + 1));
  if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) fail_with_errno("create", path);
  parent.sync();
}

}  // namespace

bool is_folder(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

std::vector<std::string> list_folder(const std::string& path) {
  std::vector<std::string> names;
  try {
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      names.push_back(entry.path().filename());
    }
  } catch (const std::filesystem::filesystem_error& error) {
    fail<CheckpointError>("cannot read {}: {}", quote_path(path), error.code().message());
  }
  std::sort(names.begin(), names.end());
  return names;
}

void remove_file(const std::string& path) noexcept { unlink(path.c_str()); }

std::string new_generation() {
  std::uint64_t bits = 0;
  if (getentropy(&bits, sizeof(bits)) != 0) fail_with_errno("call", "getentropy");
  return fmt::format("{:016x}", bits);
}

std::string shard_name(std::size_t file, std::string_view generation) {
  return fmt::format("{}{:05}-{}{}", kShardPrefix, file, generation, kSafetensorsSuffix);
}

std::string draft_name(std::string_view name, std::string_view generation) {
  return fmt::format("{}.{}{}", name, generation, kDraftSuffix);
}

std::optional<std::string_view> generation_of(std::string_view name) {
  const bool shard = name.starts_with(kShardPrefix) && name.ends_with(kSafetensorsSuffix);
  if (!shard && !name.ends_with(kDraftSuffix)) return std::nullopt;
  name.remove_suffix((shard ? kSafetensorsSuffix : kDraftSuffix).size());
  const std::size_t mark = name.find_last_not_of("0123456789abcdef");
  if (mark == std::string_view::npos || name.size() - mark - 1 != kGenerationDigits) {
    return std::nullopt;
  }
  const bool ours =
      shard ? name.find_first_not_of("0123456789", kShardPrefix.size()) == mark : name[mark] == '.';
  return ours ? std::optional(name.substr(mark + 1)) : std::nullopt;
}

Folder::Folder(std::string path) : path_(std::move(path)), descriptor_(open_folder(path_)) {
  if (descriptor_ < 0 && errno == ENOENT && path_ != ".") {
    create_folder(path_);
    descriptor_ = open_folder(path_);
  }
  if (descriptor_ < 0) fail_with_errno("write to", path_);
}

Folder::~Folder() {
  flock(descriptor_, LOCK_UN);  // A child forked meanwhile would keep the lock past the close.
  close(descriptor_);
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes what the descriptor holds.
bool Folder::try_lock() {
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void Folder::lock() {
  if (!try_lock()) {
    fail<CheckpointError>(
        "another save is writing to {}; wait for it, or if these are ranks of one job, call "
        "initialize and put the tensors on a mesh that spans them",
        quote_path(path_));
  }
}

void Folder::rename(std::string_view from, std::string_view to) const {
  const std::string target = join_path(path_, to);
  if (std::rename(join_path(path_, from).c_str(), target.c_str()) != 0) {
    fail_with_errno("write", target);
  }
}

void Folder::remove(std::string_view name) const {
  const std::string target = join_path(path_, name);
  if (unlink(target.c_str()) != 0 && errno != ENOENT) fail_with_errno("remove", target);
}

void Folder::sync() const {
  // Some network file systems cannot, and need not.
  if (fsync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP) {
    fail_with_errno("write to", path_);
  }
}

void Folder::sweep(const std::function<bool(const std::string&)>& unwanted) const noexcept {
  try {
    for (const std::string& name : list_folder(path_)) {
      if (unwanted(name)) remove_file(join_path(path_, name));
    }
  } catch (const std::exception&) {
    return;  // The next sweep has another go.
  }
}

}  // namespace shardmesh::checkpoint
