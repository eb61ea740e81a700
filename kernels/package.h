#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shardmesh/device/device.h"
#include "shardmesh/kernels/call.h"

namespace shardmesh::kernels {

struct PackageOptions {
  bool verify_hashes = true;
  std::optional<std::string> expected_op_id;
  std::optional<std::int64_t> expected_version;
};

using Scalar = std::variant<Number, std::string>;
/// A Tensor is a whole array in host memory, which every process has.
using Input = std::variant<DTensor, Tensor, Scalar>;
using Inputs = std::map<std::string, Input>;

/// What the caller says of an output: what the inputs leave open, or a tensor to fill.
struct OutputSpec {
  std::optional<Dims> shape;
  std::optional<DType> dtype;
  std::optional<DTensor> tensor;
};

struct CallOptions {
  std::map<std::string, Scalar> attrs;
  std::map<std::string, Scalar> args;
  std::map<std::string, OutputSpec> outputs;
  /// Where it runs. The default is a GPU mesh of the tensors', or with none, this process's GPU:0.
  std::optional<Mesh> mesh;
  Streams streams;
};

struct PackageContent;

#pragma GCC visibility push(default)

/// A kernel and its contract, read and verified. Loading touches no GPU. Immutable, cheap to copy,
/// and safe to share between threads. Anything wrong with a package or a call is an
/// InvalidArgument, thrown before any GPU work.
class Package {
 public:
  /// A file's bytes by its path in the package, which has been checked; none if it is missing.
  using Reader = std::function<std::optional<std::string>(const std::string& path)>;

  /// Asks only for metadata.json and the files that its digest lists, once each. `origin` names the
  /// package in messages.
  Package(const std::string& origin, const Reader& read, const PackageOptions& options = {});
  /// The folder with metadata.json, or a repository that has it in build/shardmesh.
  static Package open(const std::filesystem::path& folder, const PackageOptions& options = {});
  /// One of those that are part of the library.
  static Package builtin(std::string_view name, const PackageOptions& options = {});
  static std::vector<std::string> builtin_names();

  const std::string& op_id() const;
  std::int64_t version() const;

  /// Relays out the inputs as the manifest's rule needs, queues the kernel on each local device,
  /// and returns the outputs in the manifest's order. An output that is reduced over a split
  /// dimension comes back pending. Across processes, all make the same call.
  std::vector<std::pair<std::string, DTensor>> operator()(const Inputs& inputs,
                                                          const CallOptions& options = {},
                                                          Device& device = default_device()) const;

  /// What that would launch on each local device, or none where it skips one, for a GPU with these
  /// properties. It needs no GPU, so the tensors may be on a CPU mesh.
  std::vector<std::optional<AnyCall>> compile(const Inputs& inputs, const CallOptions& options,
                                              std::uint32_t compute_capability,
                                              std::int64_t multiprocessors) const;

 private:
  std::shared_ptr<const PackageContent> content_;
};

/// Checks a package's folder, and writes its metadata.json with the hash of every other file. What
/// else that file holds is kept. The default version is the one that it has, or 1.
void write_digest(const std::filesystem::path& folder, std::optional<std::int64_t> version = {});

/// Throws the InvalidArgument that says why such a package cannot run.
[[noreturn]] void refuse_webgpu(std::string_view origin);

#pragma GCC visibility pop

}  // namespace shardmesh::kernels
