#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardmesh/runtime/backend.h"

namespace shardmesh {

/// The most physical GPUs that one process can use.
inline constexpr int kMostGpus = 64;

struct GpuInfo {
  std::string name;
  std::int64_t memory_bytes = 0;
  int compute_capability = 0;  ///< 90 for 9.0.
  std::string uuid;            ///< 16 bytes. Unlike the ordinal, it is the same in every process.
};

/// What this process found of CUDA. Versions are 1000 * major + 10 * minor, or 0.
struct GpuSupport {
  int toolkit_version = 0;  ///< 0 if the library was built without CUDA.
  int driver_version = 0;
  int num_gpus = 0;
  std::string problem;  ///< With no usable GPU: why, and what to do about it.
};

/// Looks once, on the first call. Creates no context, and never throws.
const GpuSupport& gpu_support();

/// Describes each visible GPU.
std::vector<GpuInfo> list_gpus();

/// The GPUs whose memory this one's kernels can address, itself included, as bits by ordinal.
std::uint64_t gpus_in_reach(int ordinal);

/// A new stream, which does not synchronise with the default one.
QueuePtr make_gpu_queue(int ordinal);

/// For `backend`, which checks the ordinal.
std::unique_ptr<Backend> make_gpu_backend(int ordinal);

}  // namespace shardmesh
