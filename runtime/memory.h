#pragma once

#include <cstdint>
#include <string>

#include "shardmesh/plan/placement.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// The host's memory, or that of one physical GPU.
struct Memory {
  DeviceKind kind = DeviceKind::kCpu;
  std::int32_t ordinal = 0;  ///< CUDA's device number.

  static constexpr Memory host() { return {}; }
  static constexpr Memory gpu(std::int32_t ordinal) { return {DeviceKind::kGpu, ordinal}; }

  bool is_gpu() const { return kind == DeviceKind::kGpu; }
  std::string to_string() const { return is_gpu() ? "GPU " + std::to_string(ordinal) : "the CPU"; }
  auto operator<=>(const Memory&) const = default;
};

/// A `cudaStream_t`, which the caller owns. The default is CUDA's legacy default stream, which is
/// also PyTorch's and CuPy's.
struct Stream {
  void* handle = nullptr;

  bool operator==(const Stream&) const = default;
};

}  // namespace shardmesh
#pragma GCC visibility pop
