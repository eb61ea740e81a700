#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardmesh {

/// A pattern for whole names: `*` is any text, dots included, `?` is any one character, and
/// `{a,b}` is either text. Matching never backtracks, so it takes at most the product of the two
/// lengths. Immutable.
class Pattern {
 public:
  /// Throws InvalidArgument, also for what looks like a regular expression.
  explicit Pattern(std::string text);

  const std::string& text() const { return text_; }
  /// Whether it matches only its own text.
  bool is_literal() const { return text_.find_first_of("*?{") == std::string::npos; }
  bool matches(std::string_view name) const;
  /// If true, it matches every name that `other` does. It may miss that it does.
  bool covers(const Pattern& other) const;

 private:
  struct Part {
    enum class Kind : std::uint8_t { kAnyText, kAnyCharacter, kChoice };
    Kind kind;
    std::vector<std::string> choices;
  };

  std::string text_;
  std::vector<Part> parts_;
};

}  // namespace shardmesh
