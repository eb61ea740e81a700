#include "shardmesh/notation/notation.h"

#include <algorithm>
#include <array>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/notation/foreign.h"
#include "shardmesh/notation/hlo.h"
#include "shardmesh/notation/jax.h"
#include "shardmesh/notation/json.h"
#include "shardmesh/notation/literal.h"
#include "shardmesh/notation/pasted.h"
#include "shardmesh/notation/printouts.h"
#include "shardmesh/notation/shardy.h"
#include "shardmesh/notation/torch.h"
#include "shardmesh/proto/convert.h"

namespace shardmesh {
namespace {

constexpr std::array<std::string_view, 8> kNames = {"tf",    "short", "proto", "json",
                                                    "torch", "jax",   "hlo",   "shardy"};
constexpr std::string_view kSpaces = " \t\r\n";
constexpr std::size_t kNowhere = std::string_view::npos;

bool contains(std::string_view text, std::string_view part) { return text.find(part) != kNowhere; }

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

/// A serialized layout starts with a field tag, and holds one that no text does.
bool is_binary(std::string_view bytes) {
  return !bytes.empty() && is_one_of(bytes.substr(0, 1), {"\x0a", "\x12", "\x18"}) &&
         std::any_of(bytes.begin(), bytes.end(), [](char c) { return c == 0x12 || c == 0x18; });
}

bool is_hex(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789abcdefABCDEF \r\n") == kNowhere;
}

std::string to_hex(std::string_view bytes) {
  std::string hex;
  for (const char c : bytes) hex += fmt::format("{:02x}", static_cast<unsigned char>(c));
  return hex;
}

std::string from_hex(std::string hex) {
  std::erase_if(hex, [](char c) { return kSpaces.find(c) != kNowhere; });
  if (hex.size() % 2 != 0) fail("Proto: {} is an odd number of hex digits", quote(hex));
  std::string bytes;
  for (std::size_t i = 0; i < hex.size(); i += 2) {
    bytes += static_cast<char>(std::stoi(hex.substr(i, 2), nullptr, 16));
  }
  return bytes;
}

/// A message does not name its type, so the two are told apart by trying.
bool is_mesh_proto(const std::string& hex) {
  const auto holds = [&](auto read) {
    try {
      return read(from_hex(hex)) != decltype(read("")){};
    } catch (const InvalidArgument&) {
      return false;
    }
  };
  return !holds(layout_from_proto) && holds(mesh_from_proto);
}

bool is_tensorflow_layout(std::string_view text) {
  const std::size_t colon = text.find(':');
  return colon != kNowhere &&
         is_one_of(text.substr(0, colon), {"sharding_specs", "parted", "maximal", "shardmesh"});
}

/// Joins wrapped lines and drops spaces beside separators. No name holds a space, so the only one
/// that matters is the one before the mesh.
std::string respace(std::string_view text) {
  constexpr std::string_view kSeparators = ",|=:";
  std::string out;
  for (std::size_t gap = text.find_first_of(kSpaces); gap != kNowhere;
       gap = text.find_first_of(kSpaces)) {
    out += text.substr(0, gap);
    const std::size_t next = text.find_first_not_of(kSpaces, gap);
    const bool wrapped = contains(text.substr(gap, next - gap), "\n");
    text.remove_prefix(next);
    const bool idle = wrapped || kSeparators.find(out.back()) != kNowhere ||
                      kSeparators.find(text[0]) != kNowhere;
    if (!idle || text.starts_with("mesh:")) out += ' ';
  }
  return out.append(text);
}

bool has_key(std::string_view json, std::string_view key) {
  for (std::size_t at = json.find(key); at != kNowhere; at = json.find(key, at + 1)) {
    if (Scanner("Text", json.substr(at + key.size())).accept_spaced(":")) return true;
  }
  return false;
}

TextKind classify_braces(Scanner in) {
  if (!is_one_of(in.rest().substr(0, 1), {"\"", "'", "/", "}"})) return {Notation::kHlo, false};
  const bool is_layout = has_key(in.rest(), "\"splits\"") || has_key(in.rest(), "\"mesh\"");
  in.until(":");
  in.accept_spaced(":");
  const bool is_dict = !in.done() && parse_integer(in.rest().substr(0, 1));  // {'x': 2}
  return {is_dict && !is_layout ? Notation::kJax : Notation::kJson, !is_layout};
}

/// Text that starts with a Python call, or with a list of them.
std::optional<TextKind> classify_call(std::string_view text) {
  Scanner in("Text", text);
  if (text.starts_with("placements=")) return TextKind{Notation::kTorch, false};
  const bool listed = !literal::accept_bracket(in).empty();
  std::string_view word = literal::read_dotted(in);
  const bool called = in.accept_spaced("(");
  if (!called) {
    // Nothing but "R", or "R," before a call; "[R,_]" is the short form.
    const bool replicates = !word.empty() && word.find_first_not_of('R') == kNowhere &&
                            (!text.starts_with('[') || contains(text, "(")) && !contains(text, "=");
    return replicates ? std::optional(TextKind{Notation::kTorch, false}) : std::nullopt;
  }
  if (word == "DeviceMesh") {
    return TextKind{Notation::kTorch, !contains(text, "Shard") && !contains(text, "Replicate") &&
                                          !contains(text, "Partial")};
  }
  if (is_one_of(word, {"Mesh", "AbstractMesh", "OrderedDict"}))
    return TextKind{Notation::kJax, true};
  const std::string_view argument = in.word();
  const bool reduces = is_one_of(argument, {"sum", "avg", "min", "max", "product"});
  if (is_one_of(word, {"PartitionSpec", "NamedSharding"}) || (word == "P" && !listed && !reduces)) {
    return TextKind{Notation::kJax, false};
  }
  const bool has_options =
      is_one_of(argument, {"nested", "flat", "balanced", "repeat", "block", "sizes", "segments"});
  word.remove_prefix(word == "Replicate" ? 0 : std::min(word.find_first_not_of('R'), word.size()));
  const bool is_placement = is_one_of(word, {"DTensor", "Spec", "Replicate", "S", "_S", "P"}) ||
                            word.ends_with("Shard") || word.ends_with("Partial");
  if (!is_placement || has_options) return std::nullopt;
  return TextKind{Notation::kTorch, false};
}

TextKind classify_tidy(const std::string& text) {
  if (is_tensorflow_layout(text) || text == "empty_layout") return {Notation::kTensorFlow, false};
  if (is_hex(text)) return {Notation::kProto, is_mesh_proto(text)};
  if (text.starts_with("sdy.") || text.starts_with("#sdy.") || text.starts_with('<')) {
    return {Notation::kShardy, text.starts_with("sdy.mesh") && !contains(text, "<@") &&
                                   !contains(text, "sdy.sharding")};
  }
  Scanner in("Text", text);
  if (in.accept_spaced("{")) return classify_braces(in);
  if (literal::read_dotted(in) == "sharding" && in.accept_spaced("=") && contains(text, "{") &&
      !in.done() && !parse_integer(in.rest().substr(0, 1))) {
    return {Notation::kHlo, false};
  }
  if (const std::optional<TextKind> kind = classify_call(text)) return *kind;
  if (text == "empty_mesh" || DeviceName::try_parse(text)) return {Notation::kTensorFlow, true};
  // Outside quotes, only TensorFlow's mesh has bars, and only a layout has colons or brackets.
  for (in = Scanner("Text", text); in.until("\"|:["), in.rest().starts_with('"');) {
    in.name("a name");
  }
  if (in.rest().starts_with('|')) return {Notation::kTensorFlow, true};
  return {Notation::kShort, in.done() && contains(text, "=")};
}

/// The short form without its mesh.
Layout read_on_mesh(const std::string& text, const Mesh& mesh) {
  const std::string prefix = mesh.summary() + ':';
  try {
    const Layout read = Layout::parse(prefix + text);
    return {read.splits(), mesh, read.partial(), read.type()};
  } catch (const ParseError& error) {
    Scanner("Layout", text)
        .fail_at(std::max(error.offset(), prefix.size()) - prefix.size(), error.cause());
  }
}

void note_device_order(const Mesh& mesh, Notation notation, const NotationContext& context) {
  const bool is_xla = notation == Notation::kHlo || notation == Notation::kShardy;
  if (!context.on_note || (is_xla && context.numbering == Numbering::kDevices)) return;
  const Dims numbers = device_numbers(mesh);
  if (!std::is_sorted(numbers.begin(), numbers.end())) {
    context.note("this text numbers mesh positions, so the order of the devices does not show");
  }
}

}  // namespace

std::string_view name(Notation notation) { return kNames.at(static_cast<std::size_t>(notation)); }

Notation parse_notation(std::string_view text) {
  return static_cast<Notation>(choose("notation", text, kNames));
}

std::string tidy(std::string_view pasted) {
  if (is_binary(pasted)) return to_hex(pasted);
  std::string text = from_printout(unwrap(pasted));
  const bool has_bars = contains(text, "|") && text.find_first_of("\"'") == kNowhere;
  const bool names_mesh = !is_tensorflow_layout(text) || contains(text, "mesh:");
  return (has_bars || is_tensorflow_layout(text)) && names_mesh ? respace(text) : text;
}

TextKind classify(std::string_view pasted) { return classify_tidy(tidy(pasted)); }

Layout read_layout(std::string_view pasted, const NotationContext& context) {
  const std::string text = tidy(pasted);
  if (text.empty()) fail("Layout: the text is empty; give a layout such as 'x=2,y=4:[x,_]'");
  const TextKind kind = classify_tidy(text);
  if (kind.is_mesh) {
    fail("Layout: {} is only a mesh; give a layout on it, such as 'x=2,y=4:[x,_]'",
         read_mesh(pasted).summary());
  }
  switch (kind.notation) {
    case Notation::kProto:
      return layout_from_proto(from_hex(text));
    case Notation::kJson:
      return parse_json(text, context);
    case Notation::kTorch:
      return parse_torch(text, context);
    case Notation::kJax:
      return parse_jax(text, context);
    case Notation::kHlo:
      return parse_hlo(text, context);
    case Notation::kShardy:
      return parse_shardy(text, context);
    default:
      if (!text.starts_with('[')) return Layout::parse(text);
      return read_on_mesh(text, foreign::need_mesh("Layout", context));
  }
}

Mesh read_mesh(std::string_view pasted) {
  const std::string text = tidy(pasted);
  switch (classify_tidy(text).notation) {
    case Notation::kProto:
      return mesh_from_proto(from_hex(text));
    case Notation::kJson:
      return parse_json_mesh(text);
    case Notation::kTorch:
      return parse_torch_mesh(text);
    case Notation::kJax:
      return parse_jax_mesh(text);
    case Notation::kShardy:
      return parse_shardy_mesh(text);
    default:
      return Mesh::parse(text);
  }
}

std::string write_layout(const Layout& layout, Notation notation, const NotationContext& context) {
  if (notation >= Notation::kTorch) note_device_order(layout.mesh(), notation, context);
  switch (notation) {
    case Notation::kTensorFlow:
      if (!layout.is_tensorflow_compatible()) {
        foreign::refuse("TensorFlow", layout,
                        "it has one axis on a dimension at most, with no options and no pending "
                        "reduction; use the short form");
      }
      return layout.to_string();
    case Notation::kProto:
      return to_hex(to_proto(layout));
    case Notation::kJson:
      return to_json(layout).text();
    case Notation::kTorch:
      return to_string(to_torch(layout, context));
    case Notation::kJax:
      return to_string(to_jax(layout, context));
    case Notation::kHlo:
      return to_hlo(layout, context);
    case Notation::kShardy:
      return to_shardy(layout, context);
    default:
      return layout.to_short_string();
  }
}

std::string write_mesh(const Mesh& mesh, Notation notation) {
  if (notation == Notation::kTensorFlow) return mesh.to_string();
  if (notation == Notation::kShort) return mesh.to_short_string();
  if (notation == Notation::kProto) return to_hex(to_proto(mesh));
  if (notation == Notation::kJson) return to_json(mesh).text();
  fail("Mesh: {} is only a mesh, which converts to tf, short, proto or json; for {}, give a layout",
       mesh.summary(), name(notation));
}

}  // namespace shardmesh
