#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardmesh {

/// The parts of a device name such as "/job:worker/replica:0/task:3/device:GPU:0".
/// The views point into the text that was parsed.
struct DeviceName {
  std::string_view job;  ///< Empty if the name has none.
  std::int32_t replica = 0;
  std::optional<std::int32_t> task;
  std::string_view type;  ///< As spelt after "device:"; "/cpu:0" and "/gpu:0" give upper case.
  std::int32_t index = 0;

  /// Reads the full form, with parts left out or swapped, and "GPU:0" or "/gpu:0".
  static std::optional<DeviceName> try_parse(std::string_view text);
  /// Throws InvalidArgument where `try_parse` gives nothing.
  static DeviceName parse(std::string_view text);

  /// The full form, with job "localhost" and task 0 where they are missing.
  std::string to_string() const;
  /// Whether the type is `other`, ignoring case.
  bool has_type(std::string_view other) const;
};

}  // namespace shardmesh
