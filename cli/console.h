#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/notation/json.h"
#include "shardmesh/picture/picture.h"

namespace shardmesh::cli {

using Row = std::vector<std::string>;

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
