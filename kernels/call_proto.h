#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardmesh/kernels/call.h"

#pragma GCC visibility push(default)
namespace shardmesh::kernels {

/// The most bytes in a serialised call, once inflated.
inline constexpr std::int64_t kMostCallBytes = std::int64_t{64} << 20;

struct NamedCall {
  AnyCall call;
  std::string name;
  std::string metadata;
};

/// The bytes that jaxlib writes, not compressed. `metadata` is never interpreted.
std::string to_proto(const AnyCall& call, std::string_view name, std::string_view metadata);
/// The same in a zlib stream, which is what XLA passes to the entry points.
std::string to_opaque(const AnyCall& call, std::string_view name, std::string_view metadata);

// These throw InvalidArgument for damaged or oversized bytes.

NamedCall from_proto(std::string_view bytes);
NamedCall from_opaque(std::string_view opaque);
std::string get_serialized_metadata(std::string_view opaque);

}  // namespace shardmesh::kernels
#pragma GCC visibility pop
