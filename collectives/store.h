#pragma once

#include <memory>
#include <optional>
#include <string>

namespace shardmesh {

/// Keys and values that all of a job's processes share. Each key has one writer. Keys are made of
/// letters, digits and dots. Calls come from several threads, should not wait for other processes,
/// and may throw. A job keeps its store alive until it shuts down.
class Store {
 public:
  virtual ~Store() = default;

  /// Readers see the old value or the new one, never a mixture.
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
  virtual bool contains(const std::string& key) = 0;
  virtual void erase(const std::string& key) = 0;
};

/// A file for each key in a directory, which is created if it is missing.
std::shared_ptr<Store> make_directory_store(const std::string& directory);

}  // namespace shardmesh
