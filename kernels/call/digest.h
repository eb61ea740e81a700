#pragma once

#include <string>
#include <string_view>

namespace shardmesh::kernels {

/// The raw 32 bytes.
std::string sha256(std::string_view bytes);

/// As a package's digest spells a hash: padded base64. `algorithm` is "sha256" or "sha512".
std::string hash_in_base64(std::string_view algorithm, std::string_view bytes);

}  // namespace shardmesh::kernels
