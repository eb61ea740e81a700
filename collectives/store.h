#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#pragma GCC visibility push(default)
namespace shardmesh {

/// Keys and values that all of a job's processes share. Each key has one writer. Keys are made of
/// letters, digits and dots. Calls come from several threads, should not wait for other processes,
/// and may throw. One that blocks holds up only a thread of the library's own. A job keeps its
/// store alive until it shuts down.
class Store {
 public:
  virtual ~Store() = default;

  /// Readers see the old value or the new one, never a mixture.
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
  virtual bool contains(const std::string& key) = 0;
  virtual void erase(const std::string& key) = 0;

  /// `set`, for a value that only these processes are sure to read. A store that delivers values
  /// need not send it to any other.
  virtual void set_for(const std::string& key, const std::string& value,
                       std::span<const std::int32_t> /*readers*/) {
    set(key, value);
  }
  /// Has such a store deliver the value all the same, for a later `get`.
  virtual void request(const std::string& /*key*/, std::int32_t /*writer*/) {}
};

/// A file for each key in a directory, which is created if it is missing.
std::shared_ptr<Store> make_directory_store(const std::string& directory);

}  // namespace shardmesh
#pragma GCC visibility pop
