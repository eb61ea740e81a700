#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

/// Each target defines it. Refusing the input with InvalidArgument is the only allowed failure.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer fixes the name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);

namespace shardmesh::fuzz {

inline std::string_view as_text(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

/// For what must hold of every input that is accepted.
inline void require(bool holds, const char* claim) {
  if (holds) return;
  static_cast<void>(std::fprintf(stderr, "not true: %s\n", claim));
  std::abort();
}

}  // namespace shardmesh::fuzz
