#include "shardmesh/notation/pattern.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/pasted.h"

namespace shardmesh {
namespace {

/// Taken as a pattern, a regular expression would match nothing, and leave its tensors to a later
/// rule without a word.
bool looks_like_regex(std::string_view text) {
  for (const char* sign : {"\\", "|", "(.*)", "..*", ".+", "]+", "[0-9]"}) {
    if (text.find(sign) != kNowhere) return true;
  }
  return text.starts_with('^') || text.starts_with(".*") || text.ends_with('$');
}

std::string_view without_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

std::vector<std::string> split_choices(std::string_view list) {
  std::vector<std::string> choices;
  for (std::size_t comma = 0; comma != kNowhere; list.remove_prefix(comma + 1)) {
    comma = list.find(',');
    choices.emplace_back(without_blanks(list.substr(0, comma)));
  }
  return choices;
}

}  // namespace

Pattern::Pattern(std::string text) : text_(std::move(text)) {
  if (std::ssize(text_) > limits::kTensorNameBytes) {
    fail("the pattern is longer than {} bytes; shorten it with *", limits::kTensorNameBytes);
  }
  if (looks_like_regex(text_)) {
    fail(
        "this looks like a regular expression; use * for any text, ? for a character, and {{a,b}}");
  }
  if (without_blanks(text_) != text_)
    fail("the pattern starts or ends with a space; remove it, or use ?");
  for (std::string_view rest = text_; !rest.empty();) {
    std::size_t length = 1;
    if (rest[0] == '*' || rest[0] == '?') {
      parts_.push_back({rest[0] == '*' ? Part::Kind::kAnyText : Part::Kind::kAnyCharacter});
    } else if (rest[0] == '{') {
      const std::size_t close = rest.find_first_of("{}*?", 1);
      if (close == kNowhere || rest[close] != '}') {
        fail("a '{{' needs plain texts between commas and then a '}}', as in {{q,k,v}}_proj");
      }
      parts_.push_back({Part::Kind::kChoice, split_choices(rest.substr(1, close - 1))});
      if (parts_.back().choices.size() == 1) {
        fail("{} offers no choice; list the texts, as in {{0,1,2}}, or use *",
             quote(rest.substr(0, close + 1)));
      }
      length = close + 1;
    } else {
      length = std::min(rest.find_first_of("*?{"), rest.size());
      parts_.push_back({Part::Kind::kChoice, {std::string(rest.substr(0, length))}});
    }
    rest.remove_prefix(length);
  }
}

bool Pattern::covers(const Pattern& other) const {
  if (!other.is_literal() && text_.find('?') != kNowhere) return false;
  // No text in a pattern has a '*', so only a wildcard of this one can match the other's.
  std::string outline;
  for (const Part& part : other.parts_) outline += part.choices.size() == 1 ? part.choices[0] : "*";
  return matches(outline);
}

bool Pattern::matches(std::string_view name) const {
  // Marks the prefixes of the name, by length, that the parts so far can match.
  std::string reached(name.size() + 1, 0);
  std::string next;
  reached[0] = 1;
  for (const Part& part : parts_) {
    std::size_t at = reached.find(char{1});
    if (at == kNowhere) return false;
    if (part.kind == Part::Kind::kAnyText) {
      reached.replace(at, kNowhere, reached.size() - at, 1);
      continue;
    }
    next.assign(reached.size(), 0);
    const auto inside_character = [&](std::size_t i) {
      return i < name.size() && (static_cast<unsigned char>(name[i]) & 0xc0U) == 0x80;
    };
    for (; at != kNowhere; at = reached.find(char{1}, at + 1)) {
      for (const std::string& choice : part.choices) {
        if (name.substr(at).starts_with(choice)) next[at + choice.size()] = 1;
      }
      if (part.kind == Part::Kind::kAnyCharacter && at < name.size() && !inside_character(at)) {
        std::size_t end = at + 1;
        while (inside_character(end)) ++end;
        next[end] = 1;
      }
    }
    reached.swap(next);
  }
  return reached.back() == 1;
}

}  // namespace shardmesh
