#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
/// Input past these limits is refused before any work in proportion to it is done.
namespace shardmesh::limits {

inline constexpr std::int64_t kDevices = std::int64_t{1} << 20;
inline constexpr std::int64_t kMeshAxes = 32;
inline constexpr std::int64_t kTensorRank = 32;
/// The segments or explicit ranges of one dimension. It also limits their product over a layout's
/// dimensions, in which a pattern that repeats counts once.
inline constexpr std::int64_t kSegments = std::int64_t{1} << 16;
/// The ranges that a shard has of one dimension, where they must be listed one by one.
inline constexpr std::int64_t kListedRanges = std::int64_t{1} << 24;
/// The strided boxes that one step of a view may cut its tensors into.
inline constexpr std::int64_t kViewBoxes = std::int64_t{1} << 22;
/// Bytes in the name of a mesh, an axis or a device.
inline constexpr std::int64_t kNameBytes = 256;
/// Bytes in the text or proto form of a mesh or layout.
inline constexpr std::int64_t kTextBytes = std::int64_t{1} << 28;
/// Levels of lists and objects in a JSON file.
inline constexpr std::int64_t kJsonDepth = 16;
/// Bytes in a checkpoint's index.
inline constexpr std::int64_t kIndexBytes = std::int64_t{1} << 30;
/// Bytes in the header of a safetensors file; the `safetensors` package has the same limit.
inline constexpr std::int64_t kHeaderBytes = 100'000'000;
/// Bytes in the name of a tensor, or in a pattern for such names.
inline constexpr std::int64_t kTensorNameBytes = 4096;
/// Levels of dicts, lists and tuples that lead to a leaf of a State, and again within one value.
inline constexpr std::int64_t kStateDepth = 32;
/// Bytes in all the plain values of a checkpoint.
inline constexpr std::int64_t kValueBytes = std::int64_t{1} << 30;
/// Bytes in a tensor; the slack keeps sums over devices within 64 bits.
inline constexpr std::int64_t kTensorBytes = std::int64_t{1} << 60;

}  // namespace shardmesh::limits
#pragma GCC visibility pop
