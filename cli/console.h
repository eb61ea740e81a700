#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/core/error.h"
#include "shardmesh/core/json.h"
#include "shardmesh/picture/picture.h"

namespace shardmesh::cli {

using Row = std::vector<std::string>;

/// A ParseError that keeps enough of its text for the fault to be pointed at.
class TextError : public ParseError {
 public:
  /// `subject` names the text, as in "--shape".
  TextError(const std::string& subject, std::string_view text, const ParseError& error);

  /// All of it, unless it is longer than 1 MiB.
  const std::optional<std::string>& text() const { return text_; }
  /// The part of the line around the fault, made safe for a terminal.
  const std::string& excerpt() const { return excerpt_; }
  /// The characters of `excerpt` before the fault.
  std::int64_t column() const { return column_; }

 private:
  std::optional<std::string> text_;
  std::string excerpt_;
  std::int64_t column_;
};

/// Results go to standard output, and notes and errors to standard error. Each is in colour only
/// on a terminal, and never under NO_COLOR.
class Console {
 public:
  Console();

  const TerminalStyle& style() const { return style_; }

  static void print(std::string_view text);
  static void print_json(const JsonText::Members& members);
  /// Each row is a label and its value.
  void print_facts(const std::vector<Row>& rows) const;
  /// The first row is the heading.
  void print_table(const std::vector<Row>& rows) const;

  void note(std::string_view text) const;
  /// With a caret under the fault, if the error is a TextError.
  void report(const std::exception& error) const;

 private:
  TerminalStyle style_;
  bool color_errors_;
};

/// "1 device", "8 devices".
std::string count_of(std::int64_t count, std::string_view noun);

}  // namespace shardmesh::cli
