#pragma once

#include <fmt/format.h>

#include <utility>

#include "shardmesh/core/error.h"

namespace shardmesh {

/// Throws an `E` with a formatted message.
template <class E = InvalidArgument, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace shardmesh
