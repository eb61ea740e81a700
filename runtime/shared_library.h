#pragma once

#include <string>
#include <vector>

namespace shardmesh {

/// A library loaded on first use, and never unloaded.
class SharedLibrary {
 public:
  /// Prefers any of `names` that the process already has; else loads the first that it can.
  /// `global` shares its symbols with the plug-ins that it loads.
  explicit SharedLibrary(const std::vector<std::string>& names, bool global = false);

  explicit operator bool() const { return handle_ != nullptr; }
  /// Why it could not be loaded.
  const std::string& error() const { return error_; }

  /// Null if there is no such symbol.
  void* find(const char* symbol) const;
  /// Sets a function pointer. Throws Unavailable if there is no such symbol.
  template <class Function>
  void load(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(require(symbol));
  }
  void* require(const char* symbol) const;
  /// The file that holds a symbol.
  std::string path_of(const char* symbol) const;

 private:
  void* handle_ = nullptr;
  std::string name_;
  std::string error_;
};

}  // namespace shardmesh
