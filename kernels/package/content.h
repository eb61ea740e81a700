#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "shardmesh/kernels/package.h"
#include "shardmesh/kernels/package/manifest.h"

namespace shardmesh::kernels {

inline constexpr std::string_view kMetadataFile = "metadata.json";
inline constexpr std::int64_t kMostPackageFiles = 1024;
inline constexpr std::int64_t kMostPackageBytes = std::int64_t{256} << 20;

/// The very bytes that were verified, which are also those that get compiled.
struct PackageContent {
  /// Throws InvalidArgument.
  static PackageContent load(const Package::Reader& read, const PackageOptions& options);

  Manifest manifest;
  std::int64_t version = 0;
  /// The variants' CUDA files, and all that those include.
  std::map<std::string, std::string> sources;
  std::string sources_digest;
  /// By variant, for those that are PTX.
  std::map<std::size_t, Code> ptx;
};

/// Throws InvalidArgument unless `path` is relative, plain, and stays inside the package.
void check_package_path(std::string_view where, std::string_view path);

}  // namespace shardmesh::kernels
