#include "shardmesh/notation/tidy_text.h"

#include <algorithm>
#include <cstring>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/mesh/device_name.h"
#include "shardmesh/notation/literal.h"
#include "shardmesh/notation/pasted.h"
#include "shardmesh/notation/printouts.h"
#include "shardmesh/notation/torch.h"
#include "shardmesh/proto/convert.h"

namespace shardmesh {
namespace {

bool contains(std::string_view text, std::string_view part) { return text.find(part) != kNowhere; }

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

/// A serialized message starts with a field tag, and holds one that no text does. That of a single
/// device's mesh is just the tag 'B', a length and the device's name.
bool is_binary(std::string_view bytes) {
  if (bytes.size() > 2 && bytes[0] == 'B' && bytes[1] == std::ssize(bytes) - 2) {
    return DeviceName::try_parse(bytes.substr(2)).has_value();
  }
  return is_one_of(bytes.substr(0, 1), {"\x0a", "\x12", "\x18"}) &&
         (contains(bytes, "\x12") || contains(bytes, "\x18"));
}

/// Its value, or -1.
int hex_digit(char c) {
  if (c >= '0' && c <= '9') return c - '0';
  const int letter = (c | 0x20) - 'a';
  return letter >= 0 && letter < 6 ? 10 + letter : -1;
}

/// No message is under two bytes, so "16" is rather a mistaken count of devices.
bool is_hex(std::string_view text) {
  return text.size() >= 4 && std::all_of(text.begin(), text.end(),
                                         [](char c) { return hex_digit(c) >= 0 || is_space(c); });
}

/// Turns hex into its bytes, or returns false if a digit is left over.
bool decode_hex(std::string& text) {
  std::erase_if(text, [](char c) { return is_space(c); });
  if (text.size() % 2 != 0) return false;
  auto out = text.begin();
  for (auto in = out, end = text.end(); in != end; in += 2) {
    *out++ = static_cast<char>(16 * hex_digit(in[0]) + hex_digit(in[1]));
  }
  text.erase(out, text.end());
  return true;
}

/// A message does not name its type, so the two are told apart by trying.
bool is_mesh_proto(std::string_view bytes) {
  const auto holds = [&](auto read) {
    try {
      return read(bytes) != decltype(read(bytes)){};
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

/// Whether this is a whole mesh or layout in TensorFlow's form, and not one quoted in another.
bool has_tensorflow_mesh(std::string_view text) {
  if (is_tensorflow_layout(text)) return contains(text, "mesh:");
  return contains(text, "|") && !contains(text, "\"") && !contains(text, "'");
}

/// Joins the wrapped lines of trimmed text, and drops spaces beside separators. No name holds a
/// space, so the only one that matters is the one before the mesh.
void respace(std::string& text) {
  const auto space = [](char c) { return is_space(c); };
  const auto separates = [](char c) { return c == ',' || c == '|' || c == '=' || c == ':'; };
  char* const end = text.data() + text.size();
  char* out = std::find_if(text.data(), end, space);
  for (char* gap = out; gap != end;) {
    char* const word = std::find_if_not(gap, end, space);
    const bool idle = separates(out[-1]) || separates(*word) || std::find(gap, word, '\n') != word;
    if (!idle || std::string_view(word, end).starts_with("mesh:")) *out++ = ' ';
    gap = std::find_if(word, end, space);
    std::memmove(out, word, gap - word);
    out += gap - word;
  }
  text.resize(out - text.data());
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
  const bool is_placement =
      is_one_of(word, {"DTensor", "DTensorSpec", "Spec", "Replicate", "S", "_S", "P"}) ||
      word.ends_with("Shard") || word.ends_with("Partial");
  if (!is_placement || has_options) return std::nullopt;
  return TextKind{Notation::kTorch, false};
}

TextKind classify_text(std::string_view text) {
  if (is_tensorflow_layout(text) || text == "empty_layout") return {Notation::kTensorFlow, false};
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
  std::size_t at = 0;
  for (; at < text.size() && text[at] != '|' && text[at] != ':' && text[at] != '['; ++at) {
    if (text[at] != '"') continue;
    const std::size_t length = literal::string_length(text.substr(at));
    if (length == 0) break;
    at += length - 1;
  }
  if (at == text.size()) return {Notation::kShort, contains(text, "=")};
  return text[at] == '|' ? TextKind{Notation::kTensorFlow, true}
                         : TextKind{Notation::kShort, false};
}

}  // namespace

TidyText::TidyText(std::string pasted) : text_(std::move(pasted)), is_bytes_(is_binary(text_)) {
  if (!is_bytes_) {
    text_ = from_printout(unwrap(std::move(text_)), stated_);
    if (!is_hex(text_)) {
      if (has_tensorflow_mesh(text_)) respace(text_);
      kind_ = classify_text(text_);
      if (kind_.notation == Notation::kTorch && !kind_.is_mesh) stated_ = stated_in_torch(text_);
      return;
    }
    is_bytes_ = decode_hex(text_);
  }
  kind_ = {Notation::kProto, is_bytes_ && is_mesh_proto(text_)};
}

NotationContext TidyText::complete(NotationContext context) const {
  if (context.shape || !stated_.shape) return context;
  if (context.rank && context.rank != std::ssize(*stated_.shape)) {
    fail("Layout: the text has shape {}, but rank {} is given; leave that out",
         to_string(*stated_.shape), *context.rank);
  }
  context.shape = stated_.shape;
  if (stated_.may_be_local) {
    context.note(fmt::format("{} is taken for the whole shape; a partitioned program has a shard's",
                             to_string(*stated_.shape)));
  }
  return context;
}

std::string_view TidyText::proto() const {
  if (!is_bytes_) fail("Proto: {} is an odd number of hex digits", quote(text_));
  return text_;
}

}  // namespace shardmesh
