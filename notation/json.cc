#include "shardmesh/notation/json.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/notation/foreign.h"
#include "shardmesh/notation/pasted.h"

namespace shardmesh {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kSystem = "JSON";
constexpr std::array<std::string_view, 4> kTypes = {"empty", "static", "single_device", "parted"};
constexpr std::array<std::string_view, 3> kWildcards = {"none", "any", "match"};

Json read_document(std::string_view text) {
  constexpr int kDeepest = 8;
  constexpr int kMostParts = 4096;  // Keys and brackets.
  const Scanner in(kSystem, text);
  std::vector<std::set<std::string>> keys;
  // Only lists of devices and sizes are long: five of them, at most.
  std::int64_t parts = 0;
  std::int64_t values = 0;
  std::int64_t in_list = 0;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& value) {
    const bool is_value = event == Json::parse_event_t::value;
    in_list = is_value ? in_list + 1 : 0;
    ++(is_value ? values : parts);
    if (parts > kMostParts || in_list > limits::kDevices || values > 6 * limits::kDevices) {
      fail("{}: the text has more entries than any layout", kSystem);
    }
    if (depth > kDeepest) fail("{}: the text is nested more deeply than any layout", kSystem);
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key && !keys.back().insert(value.get<std::string>()).second) {
      fail("{}: {} is given twice; keep one", kSystem, quote(value.get<std::string>()));
    }
    return true;
  };
  try {
    return Json::parse(without_trailing_commas(std::string(text)), watch, true,
                       /*ignore_comments=*/true);
  } catch (const Json::parse_error& error) {
    in.fail_at(std::min(error.byte - 1, text.size()), json_fault(error.what()));
  } catch (const Json::out_of_range&) {
    fail("{}: a number is too large", kSystem);
  }
}

/// A value, and where in the document it is.
class Node {
 public:
  Node(const Json& value, std::string path) : value_(value), path_(std::move(path)) {}

  const Json& value() const { return value_; }
  bool has(const char* key) const { return value_.contains(key) && !value_[key].is_null(); }

  Node operator[](const char* key) const {
    if (!has(key)) fail("{}: {} has no '{}'; add it", kSystem, path_, key);
    return {value_[key], path_ + '.' + key};
  }

  void allow(const std::vector<std::string>& keys) const {
    need(value_.is_object(), "an object");
    for (auto item = value_.begin(); item != value_.end(); ++item) {
      if (std::count(keys.begin(), keys.end(), item.key()) > 0) continue;
      const std::optional<std::string> meant = closest(item.key(), keys);
      fail("{}: {} has the unknown key {}; {}", kSystem, path_, quote(item.key()),
           meant ? fmt::format("did you mean '{}'?", *meant)
                 : fmt::format("use {}", fmt::join(keys, ", ")));
    }
  }

  void read(std::string& out) const {
    need(value_.is_string(), "a string");
    out = value_.get<std::string>();
  }
  void read(bool& out) const {
    need(value_.is_boolean(), "true or false");
    out = value_.get<bool>();
  }
  void read(std::int64_t& out) const {
    need(value_.is_number_unsigned() && value_.get<std::uint64_t>() <= INT64_MAX,
         "a whole number below 2^63");
    out = value_.get<std::int64_t>();
  }
  void read(MeshAxis& out) const {
    allow({"name", "size"});
    (*this)["name"].read(out.name);
    (*this)["size"].read(out.size);
  }
  void read(Range& out) const {
    need(value_.is_array() && value_.size() == 2, "a list of a start and a stop");
    Node(value_[0], path_ + "[0]").read(out.start);
    Node(value_[1], path_ + "[1]").read(out.stop);
  }
  void read(Split& out) const;
  template <class T>
  void read(std::vector<T>& out) const {
    need(value_.is_array(), "a list");
    out.resize(value_.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      Node(value_[i], fmt::format("{}[{}]", path_, i)).read(out[i]);
    }
  }

  template <class T>
  void read_if(const char* key, T& out) const {
    if (has(key)) (*this)[key].read(out);
  }
  std::string text_or(const char* key, std::string fallback) const {
    read_if(key, fallback);
    return fallback;
  }

 private:
  void need(bool holds, std::string_view kind) const {
    if (!holds) fail("{}: {} must be {}", kSystem, path_, kind);
  }

  const Json& value_;
  std::string path_;
};

void Node::read(Split& out) const {
  if (value_.is_null()) return;
  if (value_.is_string()) return read(out.axes.emplace_back());
  if (value_.is_array()) return read(out.axes);
  allow({"axes", "rule", "sizes", "block", "segments", "repeat", "ranges", "wildcard"});
  read_if("axes", out.axes);
  read_if("sizes", out.sizes);
  has("block") && value_["block"].is_array() ? read_if("block", out.blocks)
                                             : read_if("block", out.block);
  read_if("ranges", out.ranges);
  read_if("segments", out.segments);
  read_if("repeat", out.repeat);
  out.rule = parse_split_rule(text_or("rule", "nested"));
  out.wildcard = static_cast<Wildcard>(choose("wildcard", text_or("wildcard", "none"), kWildcards));
}

Mesh mesh_of(const Node& node) {
  if (node.value().is_string()) return Mesh::parse(node.value().get<std::string>());
  MeshFields f;
  if (!node.has("global_device_ids") && node.has("axes")) {
    node.allow({"axes", "device_type"});
    node["axes"].read(f.axes);
    const std::string type = node.text_or("device_type", "CPU");
    // The bare spelling knows the usual types in any case.
    const std::string bare = type + ":0";
    if (const auto known = DeviceName::try_parse(bare)) return Mesh::local(f.axes, known->type);
    if (!DeviceName::try_parse("/device:" + bare)) {
      fail("{}: {} is not a device type; use 'CPU' or 'GPU'", kSystem, quote(type));
    }
    return Mesh::local(f.axes, type);
  }
  node.allow({"name", "axes", "global_device_ids", "global_devices", "local_device_ids",
              "local_devices", "use_xla_spmd", "single_device"});
  node.read_if("name", f.name);
  node.read_if("axes", f.axes);
  node.read_if("global_device_ids", f.global_device_ids);
  node.read_if("global_devices", f.global_devices);
  node.read_if("local_device_ids", f.local_device_ids);
  node.read_if("local_devices", f.local_devices);
  node.read_if("use_xla_spmd", f.use_xla_spmd);
  node.read_if("single_device", f.single_device);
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

std::string_view json_fault(std::string_view message) {
  // It reads "[id] parse error at ...: syntax error while ... - cause; last read: ...".
  const std::size_t dash = message.find(" - ");
  if (dash == std::string_view::npos) return "this number is too large";
  message.remove_prefix(dash + 3);
  return message.substr(0, message.find("; last read"));
}

JsonText::JsonText(double value) : text_(Json(value).dump()) {}

JsonText::JsonText(std::string_view value)
    : text_(Json(value).dump(-1, ' ', false, Json::error_handler_t::replace)) {}

JsonText JsonText::object(const Members& members) {
  JsonText out;
  out.text_ = "{";
  for (const auto& member : members) {
    if (out.text_.size() > 1) out.text_ += ", ";
    out.text_.append(JsonText(member.first).text_).append(": ").append(member.second.text_);
  }
  out.text_ += '}';
  return out;
}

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

Mesh parse_json_mesh(std::string_view text) {
  const Json document = read_document(text);
  return mesh_of({document, "mesh"});
}

Layout parse_json(std::string_view text, const NotationContext& context) {
  const Json document = read_document(text);
  const Node root(document, "layout");
  root.allow({"mesh", "splits", "partial", "type"});
  const Mesh mesh = root.has("mesh") ? mesh_of(root["mesh"]) : foreign::need_mesh(kSystem, context);
  std::vector<Split> splits;
  root["splits"].read(splits);
  Partial partial;
  if (root.has("partial")) {
    root["partial"].allow({"axes", "reduction"});
    root["partial"]["axes"].read(partial.axes);
    partial.reduction = parse_reduction(root["partial"].text_or("reduction", "sum"));
  }
  const std::size_t type = choose("layout type", root.text_or("type", "static"), kTypes);
  return {std::move(splits), mesh, std::move(partial), static_cast<LayoutType>(type)};
}

}  // namespace shardmesh
