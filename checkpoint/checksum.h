#pragma once

#include <cstdint>
#include <string_view>

namespace shardmesh::checkpoint {

/// CRC-32C (Castagnoli), by the processor's own instruction where there is one. zlib's CRC-32 would
/// take longer than the read that it checks.
std::uint32_t crc32c(std::string_view bytes);

/// The same value from a table.
std::uint32_t portable_crc32c(std::string_view bytes);

}  // namespace shardmesh::checkpoint
