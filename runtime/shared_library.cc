#include "shardmesh/runtime/shared_library.h"

#include <dlfcn.h>

#include "shardmesh/core/fail.h"

namespace shardmesh {

SharedLibrary::SharedLibrary(const std::vector<std::string>& names, bool global) {
  for (const int only_loaded : {RTLD_NOLOAD, 0}) {
    for (const std::string& name : names) {
      handle_ = dlopen(name.c_str(), RTLD_NOW | only_loaded | (global ? RTLD_GLOBAL : RTLD_LOCAL));
      name_ = name;
      if (handle_ != nullptr) return;
      const char* reason = dlerror();
      if (only_loaded == 0 && error_.empty() && reason != nullptr) error_ = reason;
    }
  }
}

void* SharedLibrary::find(const char* symbol) const {
  return handle_ == nullptr ? nullptr : dlsym(handle_, symbol);
}

void* SharedLibrary::require(const char* symbol) const {
  void* address = find(symbol);
  if (address == nullptr) fail<Unavailable>("{} lacks {}; install a newer version", name_, symbol);
  return address;
}

std::string SharedLibrary::path_of(const char* symbol) const {
  Dl_info info{};
  return dladdr(require(symbol), &info) != 0 ? info.dli_fname : name_;
}

}  // namespace shardmesh
