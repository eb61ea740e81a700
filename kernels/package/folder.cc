// The ways to load a Package, and to write a folder's digest.

#include <algorithm>
#include <fstream>
#include <set>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/json.h"
#include "shardmesh/core/replace_file.h"
#include "shardmesh/core/text.h"
#include "shardmesh/kernels/call/digest.h"
#include "shardmesh/kernels/package/content.h"
#include "shardmesh/kernels/package/embedded.h"

namespace shardmesh::kernels {
namespace {

namespace fs = std::filesystem;

/// Returns `work()`, and starts the message of a failure with `origin`.
template <class Work>
auto naming(const std::string& origin, Work work) {
  // The system would read a path only that far.
  if (origin.find('\0') != std::string::npos) {
    fail("kernel package {}: its name has a zero byte; remove it", quote(origin));
  }
  try {
    return work();
  } catch (const InvalidArgument& error) {
    fail("kernel package {}: {}", origin, error.what());
  } catch (const fs::filesystem_error& error) {
    fail("kernel package {}: cannot use {}: {}", origin, error.path1().string(),
         error.code().message());
  }
}

class PackageFolder {
 public:
  explicit PackageFolder(const fs::path& given) : path_(fs::canonical(given)) {
    if (!fs::is_directory(path_)) fail("it is a file; give the folder that holds it");
    if (fs::is_directory(path_ / "build/shardmesh")) {
      path_ /= "build/shardmesh";
    } else if (fs::is_directory(path_ / "build/webgpu")) {
      refuse_webgpu("build/webgpu");
    }
    // In Hugging Face's cache, <repository>/snapshots/<commit>/... links to blobs elsewhere in it.
    bound_ = path_;
    for (fs::path up = path_; up.has_relative_path(); up = up.parent_path()) {
      const fs::path repository = up.parent_path();
      if (up.filename() == "snapshots" && repository.filename().string().starts_with("kernels--")) {
        bound_ = repository.parent_path();
      }
    }
  }

  const fs::path& path() const { return path_; }

  std::optional<std::string> read(const std::string& name) const {
    if (!fs::exists(path_ / name)) return std::nullopt;
    const fs::path file = fs::canonical(path_ / name);
    if (std::mismatch(bound_.begin(), bound_.end(), file.begin(), file.end()).first !=
        bound_.end()) {
      fail("{} is a link that leaves the package; replace it with a copy", quote(name));
    }
    if (!fs::is_regular_file(file) || fs::file_size(file) > kMostPackageBytes) {
      fail("{} must be an ordinary file of at most {}", quote(name),
           format_bytes(kMostPackageBytes));
    }
    std::string bytes(fs::file_size(file), '\0');
    if (!std::ifstream(file, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
      fail("{} cannot be read; check its permissions", quote(name));
    }
    return bytes;
  }

  /// The files that a digest covers: all but hidden ones, metadata.json and its signature.
  std::set<std::string> files() const {
    const std::string signature = std::string(kMetadataFile) + ".sigstore";
    std::set<std::string> names;
    for (fs::recursive_directory_iterator entry(path_), end; entry != end; ++entry) {
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (entry->is_symlink() || !entry->is_directory()) {
        const std::string name = entry->path().lexically_relative(path_).generic_string();
        if (name != kMetadataFile && name != signature) names.insert(name);
      }
      if (std::ssize(names) > kMostPackageFiles) {
        fail("it has more than {} files; give the package a folder of its own", kMostPackageFiles);
      }
    }
    return names;
  }

 private:
  fs::path path_;
  fs::path bound_;  // Links may lead anywhere under it.
};

void write_metadata(const PackageFolder& folder, std::optional<std::int64_t> version) {
  const std::string name(kMetadataFile);
  const std::optional<std::string> manifest = folder.read("manifest.json");
  if (!manifest) fail("it has no manifest.json; write one, or give the folder that holds it");
  const std::set<std::string> files = folder.files();
  JsonText::Members hashes;
  for (const std::string& file : files) {
    check_package_path("write_digest", file);
    hashes.emplace_back(file, hash_in_base64("sha256", folder.read(file).value_or("")));
  }
  const JsonDocument document = read_package_json(name, folder.read(name).value_or("{}"));
  const JsonValue old = document.root();
  if (!version) version = old.find("version") ? old["version"].count(INT32_MAX) : 1;
  const std::string text = old.with(
      {{"name", Manifest::parse(*manifest).op},
       {"version", *version},
       {"backend", JsonText::object({{"type", "cuda"}})},
       {"digest",
        JsonText::object({{"algorithm", "sha256"}, {"files", JsonText::object(hashes)}})}});
  PackageContent::load(
      [&](const std::string& path) { return path == name ? text : folder.read(path); }, {});

  if (const std::error_code error = replace_file(folder.path() / name, text)) {
    fail("{} cannot be written: {}; check the folder's permissions, and the disk's room", name,
         error.message());
  }
}

}  // namespace

Package::Package(const std::string& origin, const Reader& read, const PackageOptions& options)
    : content_(naming(origin, [&] {
        return std::make_shared<const PackageContent>(PackageContent::load(read, options));
      })) {}

Package Package::open(const fs::path& folder, const PackageOptions& options) {
  const PackageFolder found = naming(folder, [&] { return PackageFolder(folder); });
  std::set<std::string> listed;
  const auto read = [&](const std::string& path) { return found.read(*listed.insert(path).first); };
  Package package(folder, read, options);
  if (!options.verify_hashes) return package;
  naming(folder, [&] {
    for (const std::string& file : found.files()) {
      if (listed.contains(file)) continue;
      fail("{} is not in the digest; remove it, or if it is yours, run write_digest", quote(file));
    }
  });
  return package;
}

Package Package::builtin(std::string_view name, const PackageOptions& options) {
  const std::vector<std::string> names = builtin_names();
  choose("built-in kernel", name, std::vector<std::string_view>(names.begin(), names.end()));
  const auto read = [&](const std::string& path) -> std::optional<std::string> {
    const auto found = embedded_files().find(fmt::format("{}/{}", name, path));
    if (found == embedded_files().end()) return std::nullopt;
    return std::string(found->second);
  };
  return {std::string(name), read, options};
}

std::vector<std::string> Package::builtin_names() {
  std::vector<std::string> names;
  for (const auto& file : embedded_files()) {
    const std::string_view path = file.first;
    if (path.ends_with("/manifest.json")) names.emplace_back(path.substr(0, path.find('/')));
  }
  return names;
}

void write_digest(const fs::path& folder, std::optional<std::int64_t> version) {
  naming(folder, [&] { write_metadata(PackageFolder(folder), version); });
}

}  // namespace shardmesh::kernels
