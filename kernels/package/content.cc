#include "shardmesh/kernels/package/content.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/json.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"
#include "shardmesh/kernels/call/digest.h"

namespace shardmesh::kernels {
namespace {

using Files = std::map<std::string, std::string>;

Files read_listed(const JsonValue& digest, const Package::Reader& read, bool verify) {
  const std::string algorithm = digest["algorithm"].text();
  if (algorithm != "sha256" && algorithm != "sha512") {
    digest["algorithm"].refuse("it must be 'sha256' or 'sha512'");
  }
  const auto listed = digest["files"].members();
  if (std::ssize(listed) > kMostPackageFiles) {
    digest.refuse(fmt::format("it lists more than {} files", kMostPackageFiles));
  }
  const std::string where = digest.where();
  for (const JsonValue& hash : listed) check_package_path(where, hash.key());

  Files files;
  std::int64_t total = 0;
  for (const JsonValue& hash : listed) {
    const std::string path(hash.key());
    std::optional<std::string> bytes = read(path);
    if (!bytes) fail("the digest lists {}, which is missing; get the package again", quote(path));
    total += std::ssize(*bytes);
    if (total > kMostPackageBytes) {
      fail("the files pass the limit of {}", format_bytes(kMostPackageBytes));
    }
    if (verify && hash_in_base64(algorithm, *bytes) != hash.text()) {
      fail(
          "{} does not have the hash in the digest, so it was altered{}; get the package again, or "
          "if the change is yours, run write_digest",
          quote(path),
          bytes->find("\r\n") == std::string::npos ? "" : ", perhaps in its line ends");
    }
    files[path] = *std::move(bytes);
  }
  return files;
}

/// A file's text, as a compiler takes it.
std::string text_of(const Files& files, const std::string& path, std::string_view user) {
  check_package_path(user, path);
  const auto found = files.find(path);
  if (found == files.end()) {
    fail("{} uses {}, which the digest does not list; add the file and run write_digest", user,
         quote(path));
  }
  std::string text = decode_text(found->second);
  if (text.find('\0') != std::string::npos) fail("{} is not text; save it as UTF-8", quote(path));
  return text;
}

/// The package's own files that a source includes. This catches mistakes, not malice: the code
/// that it would confine is about to run.
std::vector<std::string> includes_of(const std::string& path, std::string_view text) {
  std::vector<std::string> included;
  for (Scanner file(path, text); !file.done(); file.accept("\n")) {
    Scanner line = file.section("\n");
    if (!line.accept_spaced("#") || !line.accept_spaced("include")) continue;
    if (line.accept("\"")) {
      included.emplace_back(line.until("\""));
    } else if (line.accept("<")) {
      check_package_path(path, line.until(">"));
    } else {
      fail("{} includes {}; name the file itself, in quotes", path, quote(line.rest()));
    }
  }
  std::erase(included, "shardmesh.cuh");
  return included;
}

void add_source(const Files& files, const std::string& path, std::string_view user,
                Files& sources) {
  if (sources.contains(path)) return;
  const std::string& text = sources[path] = text_of(files, path, user);
  for (const std::string& header : includes_of(path, text))
    add_source(files, header, path, sources);
}

}  // namespace

void check_package_path(std::string_view where, std::string_view path) {
  constexpr std::size_t kLongest = 255;
  const std::string enclosed = fmt::format("/{}/", path);
  const auto has = [&](std::string_view part) { return enclosed.find(part) != std::string::npos; };
  const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7f; };
  if (has("//") || has("/./") || has("/../") || has("\\") || has(":") || path.size() > kLongest ||
      !is_utf8(path) || std::any_of(path.begin(), path.end(), is_control)) {
    fail("{}: the path {} may leave the package; use a plain one from its top, as in 'src/a.cu'",
         where, quote(path));
  }
}

void refuse_webgpu(std::string_view origin) {
  fail(
      "{}: this is a WebGPU package. Its code is WGSL shader templates, which neither NVRTC nor "
      "the CUDA driver accepts; use a package of CUDA source or PTX, such as a built-in one",
      origin);
}

PackageContent PackageContent::load(const Package::Reader& read, const PackageOptions& options) {
  const std::optional<std::string> text = read(std::string(kMetadataFile));
  if (!text) fail("it has no {}; if it is yours, run write_digest", kMetadataFile);
  const JsonDocument document = read_package_json(kMetadataFile, *text);
  const JsonValue metadata = document.root();
  const std::optional<JsonValue> backend = metadata.find("backend");
  if (metadata.find("webgpu") || (backend && (*backend)["type"].text() == "webgpu")) {
    refuse_webgpu(kMetadataFile);
  }
  const std::int64_t version = metadata["version"].count(INT32_MAX);
  if (options.expected_version.value_or(version) != version) {
    fail("it is version {}, not {}; ask for that version, or for another revision", version,
         *options.expected_version);
  }

  const Files files = read_listed(metadata["digest"], read, options.verify_hashes);
  PackageContent content{Manifest::parse(text_of(files, "manifest.json", "every package")),
                         version};
  const Manifest& manifest = content.manifest;
  if (options.expected_op_id.value_or(manifest.op) != manifest.op) {
    fail("its op is {}, not the expected {}; check the repository", quote(manifest.op),
         quote(*options.expected_op_id));
  }
  for (std::size_t v = 0; v < manifest.variants.size(); ++v) {
    const Manifest::Variant& variant = manifest.variants[v];
    if (variant.is_ptx) {
      content.ptx.emplace(v, Code({variant.entry, text_of(files, variant.file, "manifest.json")}));
    } else {
      add_source(files, variant.file, "manifest.json", content.sources);
    }
  }
  for (const auto& [path, source] : content.sources) {
    content.sources_digest = sha256(content.sources_digest + sha256(path) + sha256(source));
  }
  return content;
}

}  // namespace shardmesh::kernels
