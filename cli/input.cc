#include "shardmesh/cli/input.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/pasted.h"

namespace shardmesh::cli {
namespace {

struct Closer {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};

std::string read_all(std::FILE* stream, const std::string& name) {
  std::string bytes;
  std::array<char, 1 << 16> buffer{};
  while (const std::size_t count = std::fread(buffer.data(), 1, buffer.size(), stream)) {
    bytes.append(buffer.data(), count);
    if (std::ssize(bytes) > limits::kTextBytes) {
      fail("{} is longer than the limit of {}", name, format_bytes(limits::kTextBytes));
    }
  }
  if (std::ferror(stream) != 0) fail("cannot read {}: {}", name, std::strerror(errno));
  return bytes;
}

bool write_all(const std::string& path, std::string_view content) {
  const std::unique_ptr<std::FILE, Closer> file(std::fopen(path.c_str(), "wb"));
  return file && std::fwrite(content.data(), 1, content.size(), file.get()) == content.size() &&
         std::fflush(file.get()) == 0;
}

}  // namespace

std::string load(const std::string& value) {
  if (value == "-") {
    if (std::feof(stdin) != 0)
      throw UsageError("only one argument can be '-'; use @FILE for others");
    return read_all(stdin, "standard input");
  }
  if (!value.starts_with('@')) return value;
  const std::string path = value.substr(1);
  const std::unique_ptr<std::FILE, Closer> file(std::fopen(path.c_str(), "rb"));
  if (!file) fail("cannot read {}: {}", quote(path), std::strerror(errno));
  return read_all(file.get(), quote(path));
}

Mesh mesh_argument(const Arguments& arguments, const std::string& name) {
  return located(name, load(arguments[name]), [](const auto& text) { return read_mesh(text); });
}

Dims shape_argument(const Arguments& arguments, const std::string& name) {
  return located(name, load(arguments[name]), [](const auto& text) { return read_shape(text); });
}

std::int64_t bytes_argument(const Arguments& arguments, const std::string& name) {
  return located(name, arguments[name], [](const auto& text) { return read_bytes(text); });
}

std::vector<Parameter> with_context_parameters(std::vector<Parameter> own) {
  own.insert(own.end(),
             {{"--mesh", "MESH", "The mesh, for text that names none"},
              {"--rank", "N", "The tensor's rank, for text that leaves it open"},
              {.name = "--order",
               .value = "ORDER",
               .help = "What _StridedShard means on sizes where PyTorch has two meanings",
               .choices = {"fully_shard"}},
              {"--device-ids", "", "HLO and Shardy text numbers devices, not mesh positions"}});
  return own;
}

NotationContext context_argument(const Arguments& arguments, const Console& console) {
  NotationContext context;
  if (arguments.has("--mesh")) context.mesh = mesh_argument(arguments, "--mesh");
  if (arguments.has("--shape")) context.shape = shape_argument(arguments, "--shape");
  if (arguments.has("--rank")) {
    context.rank = parse_integer(arguments["--rank"]);
    if (!context.rank) fail("--rank: {} is not a whole number", quote(arguments["--rank"]));
    if (context.shape && std::ssize(*context.shape) != context.rank) {
      throw UsageError("--rank differs from that of --shape; give only the shape");
    }
  }
  if (arguments.has("--order")) context.order = StridedOrder::kFullyShard;
  if (arguments.has("--device-ids")) context.numbering = Numbering::kDevices;
  context.on_note = [&console](const std::string& text) { console.note(text); };
  return context;
}

Layout layout_from(const std::string& subject, const std::string& text,
                   const NotationContext& context) {
  return located(subject, text, [&](const auto& pasted) { return read_layout(pasted, context); });
}

Layout sole_layout(const std::string& text, const NotationContext& context) {
  Layout layout = layout_from("layout", text, context);
  if (context.shape) layout.check_shape("--shape", *context.shape);
  if (context.mesh && !layout.is_single_device() && *context.mesh != layout.mesh()) {
    context.note("the text names its own mesh, so --mesh is not used");
  }
  return layout;
}

Mesh sole_mesh(const std::string& text) {
  return located("mesh", text, [](const auto& pasted) { return read_mesh(pasted); });
}

void write_file(const std::string& path, std::string_view content) {
  namespace fs = std::filesystem;
  if (path == "-") return Console::print(content);
  // A link, a pipe or a device must be written through, not replaced.
  std::error_code unknown;
  const fs::file_status status = fs::symlink_status(path, unknown);
  const bool in_place = fs::exists(status) && !fs::is_regular_file(status);
  const std::string draft = in_place ? path : fmt::format("{}.{}.tmp", path, getpid());
  if (write_all(draft, content) && (in_place || std::rename(draft.c_str(), path.c_str()) == 0))
    return;
  const std::string cause = std::strerror(errno);
  if (!in_place) fs::remove(draft, unknown);
  fail("cannot write {}: {}", quote(path), cause);
}

}  // namespace shardmesh::cli
