#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "shardmesh/kernels/call/runtime.h"
#include "shardmesh/kernels/call_proto.h"

namespace shardmesh::kernels {

/// The call in the bytes that XLA passes at every launch, parsed once.
inline std::shared_ptr<const AnyCall> call_in(Runtime& runtime, std::string_view opaque) {
  return runtime.parsed.get(std::string(opaque), [&] {
    return std::make_shared<const AnyCall>(from_opaque(opaque).call);
  });
}

}  // namespace shardmesh::kernels
