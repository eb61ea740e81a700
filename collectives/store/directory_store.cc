#include "shardmesh/collectives/store.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

class DirectoryStore final : public Store {
 public:
  explicit DirectoryStore(const std::string& directory) {
    std::error_code error;
    directory_ = std::filesystem::absolute(directory, error);
    if (!error) std::filesystem::create_directories(directory_, error);
    if (error) {
      fail("initialize: cannot use the directory {}: {}; give one that every rank can write",
           quote(directory), error.message());
    }
  }

  void set(const std::string& key, const std::string& value) override {
    const std::string partial = fmt::format("{}.{}.partial", path(key), getpid());
    std::ofstream out(partial, std::ios::binary);
    out.write(value.data(), std::ssize(value));
    out.close();
    if (!out || std::rename(partial.c_str(), path(key).c_str()) != 0) {
      const std::string reason = std::strerror(errno);
      std::remove(partial.c_str());
      fail<CommunicationError>("cannot write {}: {}", quote(path(key)), reason);
    }
  }

  std::optional<std::string> get(const std::string& key) override {
    std::ifstream in(path(key), std::ios::binary | std::ios::ate);
    if (!in || in.tellg() < 0) return std::nullopt;
    std::string value(in.tellg(), '\0');
    if (!in.seekg(0).read(value.data(), std::ssize(value))) return std::nullopt;
    return value;
  }

  bool contains(const std::string& key) override { return std::ifstream(path(key)).is_open(); }

  void erase(const std::string& key) override { std::remove(path(key).c_str()); }

 private:
  std::string path(const std::string& key) const { return directory_ / ("shardmesh." + key); }

  std::filesystem::path directory_;
};

}  // namespace

std::shared_ptr<Store> make_directory_store(const std::string& directory) {
  return std::make_shared<DirectoryStore>(directory);
}

}  // namespace shardmesh
