#include "shardmesh/notation/pasted.h"

#include <algorithm>
#include <optional>

#include "shardmesh/core/text.h"
#include "shardmesh/notation/literal.h"

namespace shardmesh {
namespace {

/// `to` must be shorter than `from`.
void replace_all(std::string& text, std::string_view from, std::string_view to) {
  std::size_t at = text.find(from);
  if (at == kNowhere) return;
  auto out = text.begin() + static_cast<std::ptrdiff_t>(at);
  while (at < text.size()) {
    const std::string_view rest = std::string_view(text).substr(at + from.size());
    const std::string_view kept = rest.substr(0, rest.find(from));
    out = std::copy(kept.begin(), kept.end(), std::copy(to.begin(), to.end(), out));
    at += from.size() + kept.size();
  }
  text.erase(out, text.end());
}

/// Undoes what word processors, web pages and chats do to text.
void straighten(std::string& text) {
  for (const char* space : {"\u00a0", "\u2009", "\u202f"}) replace_all(text, space, " ");
  for (const char* unseen : {"\u200b", "\ufeff"}) replace_all(text, unseen, "");
  // Beside straight quotes, curly ones are part of a name.
  if (text.find('\'') != kNowhere || text.find('"') != kNowhere) return;
  for (const char* mark : {"\u2018", "\u2019"}) replace_all(text, mark, "'");
  for (const char* mark : {"\u201c", "\u201d"}) replace_all(text, mark, "\"");
}

/// Leaves the value of the string literal that is all of `text`.
void unquote(std::string& text) {
  const char mark = text.back();
  text.pop_back();
  auto out = text.begin();
  for (auto in = out + 1, end = text.end(); in != end; ++in) {
    const char next = *in == '\\' && in + 1 != end ? in[1] : '\0';
    const bool escape = next == mark || next == '\\' || next == 'n' || next == 'r';
    *out++ = !escape ? *in : next == 'n' ? '\n' : next == 'r' ? '\r' : next;
    if (escape) ++in;
  }
  text.erase(out, text.end());
}

bool is_quoted(std::string_view text) {
  return text.size() > 1 && text.front() == text.back() && (text[0] == '\'' || text[0] == '"');
}

/// The argument of a call that only wraps text.
std::optional<std::string_view> call_argument(std::string_view text) {
  if (!text.ends_with(')')) return std::nullopt;
  Scanner in("Text", text.substr(0, text.size() - 1));
  const std::string_view name = literal::read_dotted(in);
  if (!in.accept_spaced("(")) return std::nullopt;
  // JAX's Mesh('x': 2) is no wrapper.
  const bool wraps =
      name == "from_string" || ((name == "Layout" || name == "Mesh") && is_quoted(in.rest()));
  return wraps ? std::optional(in.rest()) : std::nullopt;
}

/// What lies inside the outermost wrapper, if there is one. Quotes are left to `unquote`.
std::optional<std::string_view> peel(std::string_view text) {
  if (text.size() < 2) return std::nullopt;
  if (text.starts_with("```") && text.ends_with("```") && text.size() >= 6) {
    text = text.substr(3, text.size() - 6);
    // A language's name may follow the opening fence.
    const std::size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz\r");
    return end != kNowhere && text[end] == '\n' ? text.substr(end) : text;
  }
  if ((text.starts_with("//") || text.starts_with("# ")) && text.find('\n') != kNowhere) {
    return text.substr(text.find('\n'));
  }
  for (const std::string_view repr : {"<Layout ", "<Mesh "}) {
    if (!text.starts_with(repr) || !text.ends_with('>')) continue;
    return text.substr(repr.size(), text.size() - repr.size() - 1);
  }
  if (text.ends_with(',') || text.ends_with(';')) return text.substr(0, text.size() - 1);
  if (text.starts_with('`') && text.ends_with('`')) return text.substr(1, text.size() - 2);
  return call_argument(text);
}

}  // namespace

std::string_view trim(std::string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

std::string unwrap(std::string pasted) {
  constexpr int kMostWrappers = 16;
  std::string text = decode_text(std::move(pasted));
  straighten(text);
  text = trim(text);
  for (int i = 0; i < kMostWrappers; ++i) {
    if (is_quoted(text)) {
      unquote(text);
      text = trim(text);
    } else if (const std::optional<std::string_view> inner = peel(text)) {
      text = trim(*inner);
    } else {
      break;
    }
  }
  return text;
}

std::size_t comment_length(std::string_view rest) {
  if (rest.starts_with('#') || rest.starts_with("//")) {
    return std::min(rest.find_first_of("\r\n"), rest.size());
  }
  const std::size_t end = rest.starts_with("/*") ? rest.find("*/", 2) : std::string_view::npos;
  return end == std::string_view::npos ? 0 : end + 2;
}

std::string without_trailing_commas(std::string json) {
  char* comma = nullptr;  // If nothing but spaces and comments has followed it.
  for (std::size_t at = 0; at < json.size();) {
    const std::string_view rest = std::string_view(json).substr(at);
    std::size_t length = is_space(rest[0]) ? 1 : comment_length(rest);
    if (length == 0) {
      if (comma != nullptr && (rest[0] == ']' || rest[0] == '}')) *comma = ' ';
      comma = rest[0] == ',' ? &json[at] : nullptr;
      length = rest[0] == '"' ? literal::string_length(rest) : 1;
      if (length == 0 || rest.starts_with("/*")) break;  // Never closed, which the parser will say.
    }
    at += length;
  }
  return json;
}

}  // namespace shardmesh
