#include "shardmesh/notation/json.h"

#include <algorithm>
#include <array>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/notation/foreign.h"
#include "shardmesh/notation/pasted.h"

namespace shardmesh {
namespace {

constexpr std::string_view kJson = "JSON";
constexpr std::array<std::string_view, 4> kTypes = {"empty", "static", "single_device", "parted"};
constexpr std::array<std::string_view, 3> kWildcards = {"none", "any", "match"};

// Only the lists of devices, sizes and ranges are long.
constexpr JsonFormat kLayoutJson = {.comments = true,
                                    .depth = 8,
                                    .most_values = 6 * limits::kDevices,
                                    .wrong_kind = "{where} must be {wanted}",
                                    .missing = "{where}: it has no {wanted}; add it",
                                    .too_deep = "the text is nested more deeply than any layout",
                                    .too_large = "the text has more entries than any layout"};

JsonDocument read_document(std::string_view text) {
  const Scanner in(kJson, text);
  try {
    return JsonDocument(without_trailing_commas(std::string(text)), std::string(kJson),
                        kLayoutJson);
  } catch (const ParseError& error) {
    in.fail_at(std::min(error.offset(), text.size()), error.cause());
  }
}

void read(const JsonValue& value, std::string& out) { out = value.string(); }
void read(const JsonValue& value, bool& out) { out = value.flag(); }
void read(const JsonValue& value, std::int64_t& out) { out = value.count(); }

void read(const JsonValue& value, MeshAxis& out) {
  value.allow({"name", "size"});
  out = {value["name"].text(), value["size"].count()};
}

void read(const JsonValue& value, Range& out) {
  value.need(value.kind() == JsonValue::Kind::kArray && value.items().size() == 2,
             "a list of a start and a stop");
  const Dims ends = value.counts();
  out = {ends[0], ends[1]};
}

void read(const JsonValue& value, Split& out);

template <class T>
void read(const JsonValue& value, std::vector<T>& out) {
  constexpr std::int64_t kMostSplits = 4096;  // Two bytes of text make hundreds in memory.
  const std::vector<JsonValue> items = value.items();
  if (std::ssize(items) > (std::is_same_v<T, Split> ? kMostSplits : limits::kDevices))
    fail("{}: {}", kJson, kLayoutJson.too_large);
  out.resize(items.size());
  for (std::size_t i = 0; i < out.size(); ++i) read(items[i], out[i]);
}

template <class T>
void read_if(const JsonValue& object, std::string_view key, T& out) {
  if (const std::optional<JsonValue> member = object.find(key)) read(*member, out);
}

std::string text_or(const JsonValue& object, std::string_view key, std::string fallback) {
  read_if(object, key, fallback);
  return fallback;
}

void read(const JsonValue& value, Split& out) {
  if (value.is_null()) return;
  if (value.is_string()) return read(value, out.axes.emplace_back());
  if (value.kind() == JsonValue::Kind::kArray) return read(value, out.axes);
  value.allow({"axes", "rule", "sizes", "block", "segments", "repeat", "ranges", "wildcard"});
  read_if(value, "axes", out.axes);
  read_if(value, "sizes", out.sizes);
  if (const auto block = value.find("block"))
    block->kind() == JsonValue::Kind::kArray ? read(*block, out.blocks) : read(*block, out.block);
  read_if(value, "ranges", out.ranges);
  read_if(value, "segments", out.segments);
  read_if(value, "repeat", out.repeat);
  out.rule = parse_split_rule(text_or(value, "rule", "nested"));
  out.wildcard =
      static_cast<Wildcard>(choose("wildcard", text_or(value, "wildcard", "none"), kWildcards));
}

Mesh mesh_of(const JsonValue& node) {
  if (node.is_string()) return Mesh::parse(node.string());
  MeshFields f;
  if (!node.find("global_device_ids") && node.find("axes")) {
    node.allow({"axes", "device_type"});
    read(node["axes"], f.axes);
    const std::string type = text_or(node, "device_type", "CPU");
    // The bare spelling knows the usual types in any case.
    const std::string bare = type + ":0";
    if (const auto known = DeviceName::try_parse(bare)) return Mesh::local(f.axes, known->type);
    if (!DeviceName::try_parse("/device:" + bare)) {
      fail("{}: {} is not a device type; use 'CPU' or 'GPU'", kJson, quote(type));
    }
    return Mesh::local(f.axes, type);
  }
  node.allow({"name", "axes", "global_device_ids", "global_devices", "local_device_ids",
              "local_devices", "use_xla_spmd", "single_device"});
  read_if(node, "name", f.name);
  read_if(node, "axes", f.axes);
  read_if(node, "global_device_ids", f.global_device_ids);
  read_if(node, "global_devices", f.global_devices);
  read_if(node, "local_device_ids", f.local_device_ids);
  read_if(node, "local_devices", f.local_devices);
  read_if(node, "use_xla_spmd", f.use_xla_spmd);
  read_if(node, "single_device", f.single_device);
  return Mesh(std::move(f));
}

JsonText split_json(const Split& split) {
  if (split.wildcard != Wildcard::kNone) return JsonText::object({{"wildcard", split.to_string()}});
  if (split.has_default_options()) return split.axes;
  JsonText::Members members = {{"axes", split.axes}};
  if (split.rule != SplitRule::kNested) members.emplace_back("rule", name(split.rule));
  if (!split.sizes.empty()) members.emplace_back("sizes", split.sizes);
  if (split.block != 1) members.emplace_back("block", split.block);
  if (!split.blocks.empty()) members.emplace_back("block", split.blocks);
  if (!split.ranges.empty()) members.emplace_back("ranges", split.ranges);
  if (!split.segments.empty()) members.emplace_back("segments", split.segments);
  if (split.repeat) members.emplace_back("repeat", true);
  return JsonText::object(members);
}

}  // namespace

JsonText to_json(const Mesh& mesh) {
  if (mesh.is_empty()) return JsonText::object({});
  if (mesh.is_single_device()) return JsonText::object({{"single_device", mesh.single_device()}});
  std::vector<JsonText> axes;
  for (const MeshAxis& axis : mesh.axes()) {
    axes.push_back(JsonText::object({{"name", axis.name}, {"size", axis.size}}));
  }
  const bool usual = mesh.device_type() == "CPU" || mesh.device_type() == "GPU";
  if (usual && mesh == Mesh::local(mesh.axes(), mesh.device_type())) {
    return JsonText::object({{"axes", axes}, {"device_type", mesh.device_type()}});
  }
  return JsonText::object({{"name", mesh.name()},
                           {"axes", axes},
                           {"global_device_ids", mesh.global_device_ids()},
                           {"global_devices", mesh.global_devices()},
                           {"local_device_ids", mesh.local_device_ids()},
                           {"local_devices", mesh.local_devices()},
                           {"use_xla_spmd", mesh.use_xla_spmd()}});
}

JsonText to_json(const Layout& layout) {
  std::vector<JsonText> splits;
  for (const Split& split : layout.splits()) splits.push_back(split_json(split));
  JsonText::Members members = {{"mesh", to_json(layout.mesh())}, {"splits", splits}};
  if (const Partial& partial = layout.partial(); !partial.axes.empty()) {
    members.emplace_back("partial", JsonText::object({{"axes", partial.axes},
                                                      {"reduction", name(partial.reduction)}}));
  }
  if (layout.type() != LayoutType::kStatic) {
    members.emplace_back("type", kTypes.at(static_cast<std::size_t>(layout.type())));
  }
  return JsonText::object(members);
}

Mesh parse_json_mesh(std::string_view text) { return mesh_of(read_document(text).root()); }

Layout parse_json(std::string_view text, const NotationContext& context) {
  const JsonDocument document = read_document(text);
  const JsonValue root = document.root();
  root.allow({"mesh", "splits", "partial", "type"});
  const Mesh mesh = root.find("mesh") ? mesh_of(root["mesh"]) : foreign::need_mesh(kJson, context);
  std::vector<Split> splits;
  read(root["splits"], splits);
  Partial partial;
  if (root.find("partial")) {
    root["partial"].allow({"axes", "reduction"});
    read(root["partial"]["axes"], partial.axes);
    partial.reduction = parse_reduction(text_or(root["partial"], "reduction", "sum"));
  }
  const std::size_t type = choose("layout type", text_or(root, "type", "static"), kTypes);
  return {std::move(splits), mesh, std::move(partial), static_cast<LayoutType>(type)};
}

}  // namespace shardmesh
