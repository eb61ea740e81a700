#pragma once

#include <string>
#include <string_view>
#include <system_error>

namespace shardmesh {

struct ReplaceOptions {
  /// Where the content is written first. The default is a hidden file beside the target.
  std::string draft;
  /// Whether the content reaches the disk before it takes the name.
  bool durable = false;
};

/// Gives a file new content at one stroke. After a failure it is as it was, and no draft is left.
[[nodiscard]] std::error_code replace_file(const std::string& path, std::string_view content,
                                           const ReplaceOptions& options = {});

/// Writes through whatever `path` is, such as a pipe or a link.
[[nodiscard]] std::error_code write_through(const std::string& path, std::string_view content,
                                            bool durable = false);

}  // namespace shardmesh
