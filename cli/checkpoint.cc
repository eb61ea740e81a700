// The inspect and reshard commands.

#include "shardmesh/checkpoint/checkpoint.h"

#include <algorithm>

#include "shardmesh/cli/command.h"
#include "shardmesh/cli/input.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/pasted.h"

namespace shardmesh::cli {
namespace {

/// Of all the files; a forged index could make the sum overflow.
std::int64_t bytes_of(const CheckpointInfo& info) {
  std::int64_t total = 0;
  for (const CheckpointInfo::File& file : info.files)
    total += std::min(file.bytes, INT64_MAX - total);
  return total;
}

std::string describe_checkpoint(const CheckpointInfo& info) {
  return fmt::format(
      "{}{} in {}, {}", count_of(std::ssize(info.tensors), "tensor"),
      info.values.empty() ? "" : " and " + count_of(std::ssize(info.values), "value"),
      count_of(std::ssize(info.files), "file"), format_bytes(bytes_of(info)));
}

/// A name from a file, with what would act on a terminal escaped.
std::string shown(const std::string& name) {
  const std::string quoted = quote(name);
  return quoted.substr(1, quoted.size() - 2);
}

/// "h.*.ln.bias" for "h.11.ln.bias".
std::string without_numbers(std::string_view name) {
  std::string pattern;
  for (std::size_t start = 0; start <= name.size();) {
    const std::string_view part = name.substr(start, name.find('.', start) - start);
    const bool number = !part.empty() && part.find_first_not_of("0123456789") == std::string::npos;
    pattern.append(start > 0 ? "." : "").append(number ? "*" : part);
    start += part.size() + 1;
  }
  return pattern;
}

/// Unless `all`, tensors that differ only in their layer's or expert's number share a row.
std::vector<Row> tensor_rows(const CheckpointInfo& info, bool all) {
  struct Group {
    std::string first;
    std::int64_t count = 0;
    std::int64_t bytes = 0;
  };
  std::map<Row, Group> groups;
  for (const auto& [key, tensor] : info.tensors) {
    Group& group =
        groups[{all ? key : without_numbers(key), shown(tensor.dtype_name), to_string(tensor.shape),
                std::to_string(tensor.num_shards), tensor.layout}];
    if (group.count++ == 0) group.first = key;
    group.bytes += std::min(tensor.bytes, INT64_MAX - group.bytes);
  }
  std::vector<Row> rows = {{"tensor", "count", "dtype", "shape", "bytes", "shards", "saved from"}};
  for (const auto& [key, group] : groups) {
    rows.push_back({shown(group.count == 1 ? group.first : key[0]), std::to_string(group.count),
                    key[1], key[2], format_bytes(group.bytes), key[3], shown(key[4])});
  }
  for (Row& row : rows) {
    if (!info.has_checksums) row.resize(row.size() - 2);
    if (groups.size() == info.tensors.size()) row.erase(row.begin() + 1);
  }
  return rows;
}

JsonText::Members checkpoint_json(const CheckpointInfo& info) {
  std::vector<JsonText> tensors;
  tensors.reserve(info.tensors.size());
  for (const auto& [key, tensor] : info.tensors) {
    tensors.push_back(
        JsonText::object({{"name", key},
                          {"dtype", tensor.dtype_name},
                          {"shape", tensor.shape},
                          {"bytes", tensor.bytes},
                          {"shards", tensor.num_shards},
                          {"layout", tensor.layout.empty() ? JsonText() : tensor.layout}}));
  }
  std::vector<JsonText> files;
  files.reserve(info.files.size());
  for (const CheckpointInfo::File& file : info.files) {
    files.push_back(JsonText::object({{"name", file.name}, {"bytes", file.bytes}}));
  }
  return {{"format", info.format},
          {"bytes", bytes_of(info)},
          {"files", files},
          {"tensors", tensors},
          {"values", info.values}};
}

ExitCode inspect(const Arguments& arguments, const Console& console) {
  const std::string& path = arguments["PATH"];
  CheckpointInfo info;
  try {
    info = inspect_checkpoint(path);
  } catch (const CheckpointError& error) {
    if (arguments.has("--json")) {
      Console::print_json(
          {{"intact", false}, {"problems", std::vector<std::string>{error.what()}}});
    }
    throw;
  }
  const bool verifies = info.has_checksums && !arguments.has("--quick");
  const std::vector<std::string> problems =
      verifies ? verify_checkpoint(path) : std::vector<std::string>();
  if (arguments.has("--json")) {
    JsonText::Members members = checkpoint_json(info);
    members.emplace_back("intact", verifies ? JsonText(problems.empty()) : JsonText());
    members.emplace_back("problems", problems);
    Console::print_json(members);
  } else {
    const std::string integrity =
        !info.has_checksums ? "the headers fit the files; this format has no checksums"
        : !verifies         ? "the index is intact; the files were not read"
        : problems.empty()  ? "every checksum matches"
                            : count_of(std::ssize(problems), "damaged file");
    console.print_facts({{"format", info.format},
                         {"contents", describe_checkpoint(info)},
                         {"integrity", integrity}});
    Console::print("\n");
    console.print_table(tensor_rows(info, arguments.has("--all")));
    if (arguments.has("--all") && !info.values.empty()) {
      std::vector<Row> rows = {{"value"}};
      for (const std::string& name : info.values) rows.push_back({shown(name)});
      Console::print("\n");
      console.print_table(rows);
    }
  }
  for (const std::string& problem : problems) console.report(CheckpointError(problem));
  return problems.empty() ? kSuccess : kInvalidInput;
}

Rules rules_argument(const Arguments& arguments) {
  std::optional<Mesh> mesh;
  if (arguments.has("--mesh")) mesh = mesh_argument(arguments, "--mesh");
  const std::string& value = arguments["--rules"];
  const bool is_path = value != "-" && !value.starts_with('@') && !unwrap(value).starts_with('{');
  return Rules::parse(load(is_path ? '@' + value : value), mesh);
}

void reshard_by_rules(const Arguments& arguments, const Console& console,
                      const CheckpointOptions& options) {
  const Rules rules = rules_argument(arguments);
  std::vector<std::string> names;
  for (const auto& entry : inspect_checkpoint(arguments["IN"], options).tensors)
    names.push_back(entry.first);
  for (const std::string& pattern : rules.unused(names)) {
    console.note(fmt::format("rule {} decides no tensor", quote(pattern)));
  }
  reshard_checkpoint(arguments["IN"], arguments["OUT"], rules, options);
}

void quantize_model(const Arguments& arguments, const Console& console,
                    const CheckpointOptions& options, std::int64_t max_file_bytes) {
  QuantizedOptions quantized;
  if (arguments.has("--recipe")) quantized.recipe = parse_scale_recipe(arguments["--recipe"]);
  if (arguments.has("--block")) {
    const Dims sides = shape_argument(arguments, "--block");
    if (sides.empty() || sides.size() > 2)
      throw UsageError("give --block one size, or two, as in 128x128");
    quantized.block = {sides.front(), sides.back()};
  }
  const QuantizedExport report =
      export_quantized(arguments["IN"], arguments["OUT"], arguments["--quantize"], quantized,
                       options, max_file_bytes);
  console.note(fmt::format("quantised {} of {} matrices, in blocks of {}x{}",
                           report.quantized.size(), report.quantized.size() + report.kept.size(),
                           report.block[0], report.block[1]));
}

/// The items between commas, except those in a pattern's braces.
std::vector<std::string> list_argument(const Arguments& arguments, const std::string& name) {
  if (!arguments.has(name)) return {};
  std::vector<std::string> items(1);
  bool in_braces = false;
  for (const char c : arguments[name]) {
    in_braces = c == '{' || (in_braces && c != '}');
    if (c == ',' && !in_braces) {
      items.emplace_back();
    } else if (c != ' ' || !items.back().empty()) {
      items.back() += c;
    }
  }
  return items;
}

CheckpointOptions reshard_options(const Arguments& arguments) {
  CheckpointOptions options{.select = list_argument(arguments, "--select")};
  if (arguments.has("--dtype")) options.dtype = read_dtype(arguments["--dtype"]);
  for (const std::string& rule : list_argument(arguments, "--rename")) {
    const std::size_t sign = rule.find('=');
    if (sign == std::string::npos)
      throw UsageError(
          fmt::format("--rename has {}; give OLD=NEW, as in 'model.*=*'", quote(rule)));
    options.rename.emplace_back(rule.substr(0, sign), rule.substr(sign + 1));
  }
  return options;
}

ExitCode reshard(const Arguments& arguments, const Console& console) {
  const std::string& out = arguments["OUT"];
  const bool one_file = out.ends_with(".safetensors");
  const bool merges = one_file || arguments.has("--merge") || arguments.has("--quantize");
  if (!arguments.has("--quantize") && (arguments.has("--block") || arguments.has("--recipe")))
    throw UsageError("--block and --recipe are for --quantize");
  if (arguments.has("--quantize") && (arguments.has("--rules") || arguments.has("--mesh")))
    throw UsageError(
        "--quantize writes whole tensors; leave out --rules and --mesh, and cut the result "
        "afterwards");
  if (merges && (arguments.has("--rules") || arguments.has("--mesh"))) {
    throw UsageError(
        "plain safetensors hold whole tensors; leave out --rules and --mesh, or give a folder as "
        "OUT without --merge");
  }
  if (!merges && !arguments.has("--rules")) {
    throw UsageError("give --rules to cut the tensors, or --merge to write them whole");
  }
  if (arguments.has("--max-file-size") && (one_file || !merges)) {
    throw UsageError("--max-file-size is for --merge into a folder");
  }
  const CheckpointOptions options = reshard_options(arguments);
  const std::int64_t max_file_bytes = arguments.has("--max-file-size")
                                          ? bytes_argument(arguments, "--max-file-size")
                                          : kDefaultFileBytes;
  if (arguments.has("--quantize")) {
    quantize_model(arguments, console, options, max_file_bytes);
  } else if (merges) {
    export_safetensors(arguments["IN"], out, options, max_file_bytes);
  } else {
    reshard_by_rules(arguments, console, options);
  }
  const CheckpointInfo info = inspect_checkpoint(out);
  if (arguments.has("--json")) {
    Console::print_json(checkpoint_json(info));
  } else {
    Console::print(fmt::format("wrote {}\n", describe_checkpoint(info)));
  }
  return kSuccess;
}

}  // namespace

Command inspect_command() {
  return {.name = "inspect",
          .summary = "List a checkpoint's tensors, and check its integrity",
          .parameters = {{"PATH", "",
                          "A saved folder, a safetensors file, or a Hugging Face or DCP folder"},
                         {"--quick", "", "Read only the index, not the data"},
                         {"--all", "", "Give every tensor and value a row of its own"}},
          .examples = {"checkpoint", "model.safetensors --all --json"},
          .run = inspect};
}

Command reshard_command() {
  return {
      .name = "reshard",
      .summary = "Cut a checkpoint for another mesh, or merge it into plain safetensors",
      .parameters = {{"IN", "",
                      "A saved folder, a safetensors file, or a Hugging Face or DCP folder"},
                     {"OUT", "", "A folder, or a .safetensors file to merge into"},
                     {"--rules", "FILE", "A JSON object from name patterns to layouts"},
                     {"--mesh", "MESH", "The mesh that the rules' layouts are on"},
                     {"--merge", "", "Write whole tensors, as a Hugging Face folder"},
                     {"--max-file-size", "SIZE", "The most data in a merged file (5GB)"},
                     {"--select", "PATTERNS", "Keep only the names that match, as in 'model.*'"},
                     {"--rename", "OLD=NEW", "Rename, as in 'model.*=*'; commas separate rules"},
                     {"--dtype", "DTYPE", "Cast the floating-point tensors"},
                     {"--quantize", "FORMAT", "Write a Hugging Face folder with fp8 linear layers"},
                     {"--block", "SHAPE", "The rows and columns that share a scale (128x128)"},
                     {"--recipe", "NAME", "Whose scales to match: vllm, or transformers"}},
      .examples = {"model.safetensors tp4 --mesh tp=4 --rules rules.json",
                   "checkpoint merged.safetensors --dtype bf16",
                   "checkpoint hub --merge --max-file-size 2GB", "llama llama-fp8 --quantize fp8"},
      .run = reshard};
}

}  // namespace shardmesh::cli
