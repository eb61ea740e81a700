#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Files appear in a folder under names that nothing refers to yet, and one rename then makes them
/// its content. Each attempt puts a fresh *generation* in its names. Failures are CheckpointErrors.
namespace shardmesh::checkpoint {

bool is_folder(const std::string& path);
/// Sorted.
std::vector<std::string> list_folder(const std::string& path);
/// Gives up silently, since all it removes is litter.
void remove_file(const std::string& path) noexcept;

/// 16 random hexadecimal digits.
std::string new_generation();
/// "shard-00003-GENERATION.safetensors".
std::string shard_name(std::size_t file, std::string_view generation);
/// "NAME.GENERATION.partial", for a file that will be renamed to `name`.
std::string draft_name(std::string_view name, std::string_view generation);
/// Of a name that either of those two made.
std::optional<std::string_view> generation_of(std::string_view name);

/// A folder that is being written to.
class Folder {
 public:
  /// Creates it and its parents if they are missing.
  explicit Folder(std::string path);
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  const std::string& path() const { return path_; }
  /// Keeps other writers out, where the file system has locks. Throws if one is in.
  void lock();
  bool try_lock();

  /// Atomic, and replaces `to`.
  void rename(std::string_view from, std::string_view to) const;
  /// It may be gone already.
  void remove(std::string_view name) const;
  /// Returns when the names made, changed and removed so far would survive a loss of power.
  void sync() const;
  /// Removes the files that `unwanted` picks, as far as it can.
  void sweep(const std::function<bool(const std::string&)>& unwanted) const noexcept;

 private:
  std::string path_;
  int descriptor_ = -1;
};

}  // namespace shardmesh::checkpoint
