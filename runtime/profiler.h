#pragma once

#include <string_view>

namespace shardmesh {

/// Marks its own lifetime on this thread as an NVTX range, in the domain "shardmesh". With no
/// profiler attached, or in a build without NVTX, it does nothing.
class ProfilerRange {
 public:
  /// The range is called `name`, followed by `detail`.
  [[nodiscard]] explicit ProfilerRange(std::string_view name, std::string_view detail = {});
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();
};

}  // namespace shardmesh
