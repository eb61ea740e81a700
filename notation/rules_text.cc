// Rules::parse, which reads a rules file.

#include <algorithm>
#include <array>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/json.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/pasted.h"
#include "shardmesh/notation/rules.h"

namespace shardmesh {
namespace {

/// Appends the string that starts `rest` in double quotes, and returns its length there.
std::size_t copy_string(std::string_view rest, std::string& out) {
  const char mark = rest[0];
  out += '"';
  for (std::size_t i = 1; i < rest.size(); ++i) {
    if (rest[i] == mark) {
      out += '"';
      return i + 1;
    }
    if (rest[i] == '\\' && i + 1 < rest.size()) {
      // As in Python, a backslash that escapes nothing stands for itself.
      const bool escapes = std::string_view("\"\\/bfnrtu").find(rest[++i]) != kNowhere;
      out += escapes ? "\\" : rest[i] == '\'' ? "" : "\\\\";
    } else if (rest[i] == '"') {
      out += '\\';
    }
    out += rest[i];
  }
  return rest.size();
}

/// Unwraps a file, but keeps the comments and spaces before its object, so that an error's line
/// number is the file's.
std::string unwrap_file(std::string_view pasted) {
  std::string file = decode_text(std::string(pasted));
  std::string_view rest = file;
  while (!rest.empty()) {
    const std::size_t length = is_space(rest[0]) ? 1 : comment_length(rest);
    if (length == 0) break;
    rest.remove_prefix(length);
  }
  if (rest.empty()) fail("Rules: the text is empty; give {{\"PATTERN\": \"LAYOUT\", ...}}");
  const std::string margin = file.substr(0, rest[0] == '{' ? file.size() - rest.size() : 0);
  file.erase(0, margin.size());
  return margin + unwrap(std::move(file));
}

/// JSON for text that may have comments, trailing commas and Python's literals. Lines stay where
/// they are.
std::string to_strict_json(std::string_view rest) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kPython = {
      {{"None", "null"},
       {"True", "true"},
       {"False", "false"},
       {"...", "\"...\""},
       {"(", "["},
       {")", "]"}}};
  std::string out;
  out.reserve(rest.size());
  while (!rest.empty()) {
    std::size_t length = comment_length(rest);
    if (length > 0) {
      for (const char c : rest.substr(0, length)) out += c == '\n' ? c : ' ';
    } else if (rest[0] == '"' || rest[0] == '\'') {
      length = copy_string(rest, out);
    } else if (rest.starts_with("/*")) {
      return out.append(rest);  // Never closed, which the parser will say.
    } else {
      const auto* word = std::find_if(kPython.begin(), kPython.end(),
                                      [&](const auto& w) { return rest.starts_with(w.first); });
      out += word != kPython.end() ? word->second : rest.substr(0, 1);
      length = word != kPython.end() ? word->first.size() : 1;
    }
    rest.remove_prefix(length);
  }
  return without_trailing_commas(std::move(out));
}

Rule rule_of(const JsonValue& value) {
  Rule rule{std::string(value.key())};
  if (value.kind() == JsonValue::Kind::kString) {
    rule.target = std::string(value.string());
  } else if (value.kind() == JsonValue::Kind::kObject) {
    rule.target = value.canonical();
  } else if (value.kind() == JsonValue::Kind::kArray) {
    std::vector<std::string> splits;
    for (const JsonValue& item : value.items()) splits.push_back(item.canonical());
    rule.open = !splits.empty() && splits.back() == "\"...\"";
    if (rule.open) splits.pop_back();
    rule.target = fmt::format("{{\"splits\":[{}]}}", fmt::join(splits, ","));
  } else {
    fail(
        "Rules: rule {}: {} is not a layout; give one such as \"[x,_]\", \"replicated\" or "
        "\"skip\"",
        quote(rule.pattern), value.canonical());
  }
  return rule;
}

}  // namespace

Rules Rules::parse(std::string_view pasted, const std::optional<Mesh>& mesh) {
  const std::string text = to_strict_json(unwrap_file(Scanner("Rules", pasted).rest()));
  const JsonDocument document(text, "Rules");
  if (document.root().kind() != JsonValue::Kind::kObject) {
    fail("Rules: the text is not an object; give {{\"PATTERN\": \"LAYOUT\", ...}}");
  }
  std::vector<Rule> rules;
  for (const JsonValue& member : document.root().members()) rules.push_back(rule_of(member));
  return Rules(rules, mesh);
}

}  // namespace shardmesh
