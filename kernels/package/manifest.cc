#include "shardmesh/kernels/package/manifest.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/json.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"

namespace shardmesh::kernels {
namespace {

constexpr std::string_view kFile = "manifest.json";
constexpr std::array<std::string_view, 4> kIntegers = {"i32", "u32", "i64", "u64"};
constexpr std::array<std::string_view, 8> kScalarTypes = {"i32",  "u32",  "i64",  "u64",
                                                          "fp32", "fp64", "bool", "string"};

/// Returns `read()`, and says where in the file an InvalidArgument from it arose.
template <class Read>
auto at(const JsonValue& node, Read read) {
  try {
    return read();
  } catch (const InvalidArgument& error) {
    node.refuse(error.what());
  }
}

bool is_identifier(std::string_view name) { return spell_name(name) == name; }

std::vector<std::pair<std::string, JsonValue>> named(const JsonValue& object) {
  std::vector<std::pair<std::string, JsonValue>> members;
  for (const JsonValue& member : object.members()) members.emplace_back(member.key(), member);
  return members;
}

/// Those of a section that may be left out.
std::vector<std::pair<std::string, JsonValue>> members_of(const JsonValue& root,
                                                          std::string_view section) {
  if (const std::optional<JsonValue> found = root.find(section)) return named(*found);
  return {};
}

Number number_of(const JsonValue& value) {
  const std::string text = value.canonical();
  if (text == "true" || text == "false") return value.flag();
  if (const std::optional<std::int64_t> integer = parse_integer(text)) return *integer;
  const auto reads_as = [&](auto& number) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    return error == std::errc() && end == text.data() + text.size();
  };
  if (std::uint64_t large = 0; reads_as(large)) return large;
  double real = 0;  // It stays so for a number too small to hold.
  value.need(reads_as(real) || (value.kind() == JsonValue::Kind::kOther && !value.is_null()),
             "a number, true or false");
  return real;
}

bool is_scalar(const JsonValue& input) { return input.find("type").has_value(); }

std::vector<Rule::Operand> read_operands(const JsonValue& root, const std::string& role) {
  std::vector<Rule::Operand> operands;
  for (const auto& [name, node] : members_of(root, role + 's')) {
    if (role == "input" && is_scalar(node)) continue;
    node.allow({"dtype", "dims", "description"});
    Rule::Operand& operand = operands.emplace_back(Rule::Operand{role + ' ' + quote(name)});
    for (const JsonValue& dim : node["dims"].items()) {
      operand.dims.push_back(dim.is_string() ? dim.text() : std::to_string(dim.count()));
      const std::string& text = operand.dims.back();
      if (dim.is_string() && text != "..." && !is_identifier(text)) {
        dim.refuse("it must be a name, a number or '...'");
      }
    }
  }
  return operands;
}

class ManifestReader {
 public:
  explicit ManifestReader(const JsonValue& root) : root_(root), manifest_{read_rule({})} {}

  Manifest read() && {
    manifest_.op = root_["op"].text();
    if (const auto autotune = root_.find("autotune")) manifest_.autotune = autotune->flag();
    declare(root_, "arch", {Symbol::kInteger}, 1);
    declare(root_, "multiprocessors", {Symbol::kInteger}, 1);
    declare(root_, "workspace", {Symbol::kOpaque}, 0);
    for (const Dimension& dimension : manifest_.rule.dimensions()) {
      if (dimension.extent == Dimension::kUnknown) {
        declare(root_, dimension.name, {Symbol::kDimension}, 3);
      } else {
        manifest_.num_slots += 3;
      }
    }
    for (const auto& [name, node] : members_of(root_, "types")) read_type(name, node);
    for (const auto& [name, node] : members_of(root_, "inputs")) {
      is_scalar(node) ? read_scalar("inputs", name, node) : read_tensor(name, node);
    }
    for (const auto& [name, node] : members_of(root_, "outputs")) read_tensor(name, node);
    for (const char* section : {"attrs", "args"}) {
      for (const auto& [name, node] : members_of(root_, section)) read_scalar(section, name, node);
    }
    check_types_are_used();
    read_extents();
    read_variants(root_["variants"]);
    manifest_.rule = read_rule(offsets_);
    return std::move(manifest_);
  }

 private:
  Rule read_rule(const std::vector<std::string>& contiguous) const {
    std::map<std::string, Sharding> shardings;
    for (const auto& member : members_of(root_, "sharding")) {
      const std::string text = member.second.text();
      shardings[member.first] = at(member.second, [&] { return Sharding::parse(text); });
    }
    for (const std::string& name : contiguous) shardings[name].contiguous = true;
    return {kFile, read_operands(root_, "input"), read_operands(root_, "output"), shardings};
  }

  /// Returns the first of the symbol's slots.
  std::size_t declare(const JsonValue& node, const std::string& name, Symbol symbol,
                      std::size_t slots) {
    if (!is_identifier(name)) node.refuse("a name has only letters, digits and underscores");
    if (slots > 0) symbol.index = manifest_.num_slots;
    if (!symbols_.emplace(name, symbol).second) {
      node.refuse(fmt::format("the name {} is already in use; choose another", quote(name)));
    }
    manifest_.num_slots += slots;
    return symbol.index;
  }

  void read_type(const std::string& type_name, const JsonValue& node) {
    Manifest::Type type{type_name};
    Symbol symbol{Symbol::kType};
    for (const JsonValue& item : node.items()) {
      const std::string text = item.text();
      type.choices.push_back(at(item, [&] { return parse_dtype(text); }));
      symbol.choices.emplace_back(name(type.choices.back()));
    }
    if (type.choices.empty()) node.refuse("it must list a dtype");
    type.slot = declare(node, type_name, std::move(symbol), 2);
    manifest_.types.push_back(std::move(type));
  }

  void read_tensor(const std::string& name, const JsonValue& node) {
    std::vector<Manifest::Type>& types = manifest_.types;
    const std::string dtype = node["dtype"].text();
    const std::size_t type =
        std::find_if(types.begin(), types.end(),
                     [&](const auto& each) { return !dtype.empty() && each.name == dtype; }) -
        types.begin();
    if (type == types.size()) {
      types.push_back({"", {at(node, [&] { return parse_dtype(dtype); })}, manifest_.num_slots});
      manifest_.num_slots += 2;
    }
    declare(node, name, {Symbol::kTensor, manifest_.tensors.size()}, 0);
    manifest_.tensors.push_back({name, type});
  }

  void check_types_are_used() const {
    for (std::size_t t = 0; t < manifest_.types.size(); ++t) {
      const auto uses = [&](const Manifest::Tensor& tensor) { return tensor.type == t; };
      if (std::any_of(manifest_.tensors.begin(), manifest_.tensors.end(), uses)) continue;
      root_["types"][manifest_.types[t].name].refuse("no tensor has this type; remove it");
    }
  }

  void read_scalar(const std::string& section, const std::string& name, const JsonValue& node) {
    node.allow({"type", "values", "default", "description"});
    Manifest::Scalar scalar{name, section, node["type"].text()};
    at(node, [&] { return choose("scalar type", scalar.type, kScalarTypes); });
    if (scalar.type == "string") {
      for (const JsonValue& item : node["values"].items()) scalar.choices.push_back(item.text());
    }
    if (scalar.choices.empty() && (scalar.type == "string" || node.find("values"))) {
      node.refuse("a string, and nothing else, must list its values");
    }
    if (const auto fallback = node.find("default")) {
      if (section == "args") fallback->refuse("args are required; move it to attrs");
      scalar.fallback.emplace();
      if (fallback->is_string()) {
        *scalar.fallback = fallback->text();
      } else {
        *scalar.fallback = number_of(*fallback);
      }
      scalar.convert(fallback->where(), *scalar.fallback);
    }
    // A u64 may not fit in an expression's integers.
    const bool usable = !scalar.type.starts_with("fp") && scalar.type != "u64";
    scalar.slot =
        declare(node, name, {usable ? Symbol::kInteger : Symbol::kOpaque, 0, scalar.choices}, 1);
    manifest_.scalars.push_back(std::move(scalar));
  }

  Expression expression(const JsonValue& node, std::string_view text) {
    Expression result(node.where(), text, symbols_);
    const std::vector<Dimension>& dimensions = manifest_.rule.dimensions();
    for (std::size_t d = 0; d < dimensions.size(); ++d) {
      if (result.reads_slot(Manifest::slot_of_dimension(d) + 2))
        offsets_.push_back(dimensions[d].name);
    }
    return result;
  }

  Expression expression(const JsonValue& node) {
    return expression(node, node.is_string() ? node.text() : std::to_string(node.count()));
  }

  /// An extent is computed before the outputs' shapes are known, and before any GPU is.
  void read_extents() {
    const Symbols all = symbols_;
    const std::vector<Dimension>& dimensions = manifest_.rule.dimensions();
    std::vector<std::string> open;
    for (const Dimension& dimension : dimensions) {
      const auto has = [&](const Rule::Operand& input) {
        return std::count(input.dims.begin(), input.dims.end(), dimension.name) > 0;
      };
      const auto& inputs = manifest_.rule.inputs();
      if (std::none_of(inputs.begin(), inputs.end(), has) && symbols_.erase(dimension.name) > 0) {
        open.push_back(dimension.name);
      }
    }
    for (const auto& output : members_of(root_, "outputs")) symbols_.erase(output.first);
    symbols_.erase("arch");
    symbols_.erase("multiprocessors");
    for (const auto& member : members_of(root_, "extents")) {
      if (std::count(open.begin(), open.end(), member.first) == 0) {
        member.second.refuse("it must be a dimension that only outputs have");
      }
      const auto found = std::find_if(dimensions.begin(), dimensions.end(),
                                      [&](const auto& each) { return each.name == member.first; });
      manifest_.extents.emplace_back(found - dimensions.begin(), expression(member.second));
    }
    symbols_ = all;
  }

  Manifest::Argument read_argument(const JsonValue& node) {
    using Argument = Manifest::Argument;
    const std::string text = node.text();
    const std::size_t colon = text.find(':');
    const std::string prefix = colon == std::string::npos ? "" : text.substr(0, colon);
    const std::string rest = text.substr(colon + 1);
    if (std::count(kIntegers.begin(), kIntegers.end(), prefix) > 0) {
      return {Argument::kInteger, 0, prefix, expression(node, rest)};
    }
    if (text == "workspace") return {Argument::kWorkspace, manifest_.tensors.size()};
    for (std::size_t t = 0; t < manifest_.tensors.size(); ++t) {
      if (manifest_.tensors[t].name != rest) continue;
      if (text == rest) return {Argument::kTensor, t};
      if (prefix == "zeroed" && t >= manifest_.num_inputs()) return {Argument::kZeroed, t};
    }
    for (std::size_t s = 0; s < manifest_.scalars.size(); ++s) {
      if (manifest_.scalars[s].name == text) return {Argument::kScalar, s};
    }
    node.refuse(fmt::format(
        "{} must be a tensor, a scalar, 'zeroed:' and an output, 'workspace', or a type and an "
        "expression, as in 'i64:numel(x)'",
        quote(text)));
  }

  /// Each comes after those that it uses, since tools that rewrite JSON may sort its keys.
  std::vector<Manifest::Constant> read_constants(const JsonValue& node) {
    constexpr std::size_t kMost = 64;
    const auto members = named(node);
    if (members.size() > kMost) node.refuse(fmt::format("there may be {} at most", kMost));
    std::vector<Manifest::Constant> constants(members.size());
    for (std::size_t c = 0; c < members.size(); ++c) {
      const auto& [name, value] = members[c];
      constants[c] = {name, {}, declare(value, name, {Symbol::kInteger}, 1)};
    }
    for (std::size_t c = 0; c < members.size(); ++c)
      constants[c].value = expression(members[c].second);
    for (auto next = constants.begin(); next != constants.end(); ++next) {
      const auto ready = std::find_if(next, constants.end(), [&](const auto& constant) {
        return std::none_of(next, constants.end(), [&](const auto& later) {
          return constant.value.reads_slot(later.slot);
        });
      });
      if (ready == constants.end()) node.refuse("some of them depend on each other in a circle");
      std::iter_swap(next, ready);
    }
    return constants;
  }

  Manifest::Variant read_variant(const JsonValue& node) {
    node.allow({"when", "kind", "file", "entry", "constants", "grid", "num_warps", "num_ctas",
                "shared_bytes", "workspace_bytes", "global_scratch_size", "global_scratch_align",
                "params", "description"});
    Manifest::Variant variant;
    const std::string kind = node["kind"].text();
    if (kind != "cuda" && kind != "ptx") {
      node["kind"].refuse("it must be 'cuda' or 'ptx'; publish a Triton kernel as its PTX");
    }
    variant.is_ptx = kind == "ptx";
    variant.file = node["file"].text();
    variant.entry = node["entry"].text();
    const auto read_if = [&](const char* key, Expression& out) {
      if (const auto found = node.find(key)) out = expression(*found);
    };
    read_if("when", variant.when);
    if (const auto constants = node.find("constants"))
      variant.constants = read_constants(*constants);
    for (const JsonValue& item : node["grid"].items()) variant.grid.push_back(expression(item));
    if (variant.grid.empty() || variant.grid.size() > 3) node["grid"].refuse("give 1 to 3 extents");
    read_if("num_warps", variant.num_warps);
    read_if("num_ctas", variant.num_ctas);
    read_if("shared_bytes", variant.shared_bytes);
    read_if("workspace_bytes", variant.workspace_bytes);
    if (const auto size = node.find("global_scratch_size")) {
      variant.global_scratch_size = size->count(UINT32_MAX);
    }
    if (const auto align = node.find("global_scratch_align")) {
      variant.global_scratch_align = align->count(UINT32_MAX);
    }
    for (const JsonValue& item : node["params"].items()) {
      variant.arguments.push_back(read_argument(item));
    }
    for (const Manifest::Constant& constant : variant.constants) symbols_.erase(constant.name);

    const std::vector<std::size_t> buffers = variant.buffers();
    for (std::size_t t = manifest_.num_inputs(); t < manifest_.tensors.size(); ++t) {
      if (std::count(buffers.begin(), buffers.end(), t) > 0) continue;
      node["params"].refuse(
          fmt::format("nothing would write output {}; pass it", quote(manifest_.tensors[t].name)));
    }
    if ((std::count(buffers.begin(), buffers.end(), manifest_.tensors.size()) > 0) !=
        node.find("workspace_bytes").has_value()) {
      node.refuse("give both 'workspace_bytes' and the parameter 'workspace', or neither");
    }
    return variant;
  }

  void read_variants(const JsonValue& list) {
    for (const JsonValue& node : list.items()) {
      manifest_.variants.push_back(read_variant(node));
      if (manifest_.autotune &&
          manifest_.variants.back().buffers() != manifest_.variants[0].buffers()) {
        node["params"].refuse(
            "with autotune, all variants take the same tensors in the same order");
      }
    }
    if (manifest_.variants.empty()) list.refuse("it must list an implementation");
  }

  const JsonValue& root_;
  Manifest manifest_;
  Symbols symbols_;
  std::vector<std::string> offsets_;  // The dimensions whose offset an expression reads.
};

}  // namespace

std::pair<Parameter, std::int64_t> Manifest::Scalar::convert(
    std::string_view where, const std::variant<Number, std::string>& value) const {
  if (type == "string") {
    const auto* text = std::get_if<std::string>(&value);
    const auto found =
        text == nullptr ? choices.end() : std::find(choices.begin(), choices.end(), *text);
    if (found == choices.end()) {
      fail("{}: {} must be one of '{}'", where, quote(name), fmt::join(choices, "', '"));
    }
    const auto index = static_cast<std::int32_t>(found - choices.begin());
    return {index, index};
  }
  const auto* number = std::get_if<Number>(&value);
  const bool is_float = type.starts_with("fp");
  if (number == nullptr || std::holds_alternative<bool>(*number) != (type == "bool") ||
      (std::holds_alternative<double>(*number) && !is_float)) {
    fail("{}: {} is {}, so it must be {}", where, quote(name), type,
         type == "bool" ? "true or false"
         : is_float     ? "a number"
                        : "an integer");
  }
  if (type == "bool") return {std::get<bool>(*number), std::get<bool>(*number) ? 1 : 0};
  if (is_float) {
    const double real = std::visit([](auto each) { return static_cast<double>(each); }, *number);
    if (type == "fp64" || !std::isfinite(real) || std::isfinite(static_cast<float>(real))) {
      return {scalar_parameter(real, type), 0};
    }
  } else {
    try {
      const auto* small = std::get_if<std::int64_t>(number);
      return {scalar_parameter(*number, type), small != nullptr ? *small : 0};
    } catch (const InvalidArgument&) {  // NOLINT(bugprone-empty-catch): reworded below.
    }
  }
  fail("{}: {} is {}, which does not fit in {}", where, quote(name),
       std::visit([](auto each) { return fmt::to_string(each); }, *number), type);
}

std::vector<std::size_t> Manifest::Variant::buffers() const {
  std::vector<std::size_t> indices;
  for (const Argument& argument : arguments) {
    if (argument.is_buffer()) indices.push_back(argument.index);
  }
  return indices;
}

JsonDocument read_package_json(std::string_view file, std::string_view text) {
  constexpr std::string_view kTooMuch =
      "the file is larger or more deeply nested than a package's may be";
  static constexpr JsonFormat kFormat = {.comments = true,
                                         .depth = limits::kJsonDepth + 1,
                                         .most_values = 1 << 15,
                                         .longest_key = 512,
                                         .wrong_kind = "{where}: it must be {wanted}",
                                         .missing = "{where}: it has no {wanted}; add it",
                                         .too_deep = kTooMuch,
                                         .too_large = kTooMuch,
                                         .malformed = "the file is not JSON: parse error at "};
  return JsonDocument(decode_text(std::string(text)), std::string(file), kFormat);
}

Manifest Manifest::parse(std::string_view text) {
  const JsonDocument document = read_package_json(kFile, text);
  const JsonValue root = document.root();
  if (const std::int64_t format = root["format"].count(INT32_MAX); format != 1) {
    root["format"].refuse(fmt::format("it is {}, and this shardmesh reads 1; upgrade it", format));
  }
  root.allow({"format", "op", "description", "types", "inputs", "outputs", "attrs", "args",
              "extents", "sharding", "autotune", "variants"});
  return ManifestReader(root).read();
}

}  // namespace shardmesh::kernels
