#include "shardmesh/collectives/store/directory_store.h"

#include <cstdio>
#include <filesystem>
#include <fstream>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/fresh_path.h"
#include "shardmesh/core/replace_file.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

class DirectoryStore : public Store {
 public:
  explicit DirectoryStore(const std::string& directory) {
    std::error_code error;
    directory_ = std::filesystem::absolute(directory, error);
    refresh_path(directory_);
    if (!error) std::filesystem::create_directories(directory_, error);
    if (error) {
      fail("initialize: cannot use the directory {}: {}; give one that every rank can write",
           quote(directory), error.message());
    }
  }

  void set(const std::string& key, const std::string& value) override {
    if (const std::error_code error = replace_file(path(key), value))
      fail<CommunicationError>("cannot write {}: {}", quote(path(key)), error.message());
  }

  std::optional<std::string> get(const std::string& key) override {
    refresh_folder(directory_);
    std::ifstream in(path(key), std::ios::binary | std::ios::ate);
    if (!in || in.tellg() < 0) return std::nullopt;
    std::string value(in.tellg(), '\0');
    if (!in.seekg(0).read(value.data(), std::ssize(value))) return std::nullopt;
    return value;
  }

  bool contains(const std::string& key) override {
    refresh_folder(directory_);
    return std::ifstream(path(key)).is_open();
  }

  void erase(const std::string& key) override { std::remove(path(key).c_str()); }

 protected:
  const std::filesystem::path& directory() const { return directory_; }

 private:
  std::string path(const std::string& key) const { return directory_ / ("shardmesh." + key); }

  std::filesystem::path directory_;
};

class PassingDirectoryStore final : public DirectoryStore {
 public:
  PassingDirectoryStore(const std::string& directory, std::int32_t process)
      : DirectoryStore(directory), mark_(fmt::format("{}.present", process)) {
    set(mark_, "");
  }
  PassingDirectoryStore(const PassingDirectoryStore&) = delete;
  PassingDirectoryStore& operator=(const PassingDirectoryStore&) = delete;

  ~PassingDirectoryStore() override {
    erase(mark_);
    std::error_code error;
    std::filesystem::directory_iterator entry(directory(), error);
    for (; !error && entry != end(entry); entry.increment(error)) {
      if (entry->path().extension() == ".present") return;
    }
    std::filesystem::remove_all(directory(), error);
  }

 private:
  std::string mark_;
};

}  // namespace

std::shared_ptr<Store> make_passing_directory_store(const std::string& directory,
                                                    std::int32_t process) {
  return std::make_shared<PassingDirectoryStore>(directory, process);
}

std::shared_ptr<Store> make_directory_store(const std::string& directory) {
  return std::make_shared<DirectoryStore>(directory);
}

}  // namespace shardmesh
