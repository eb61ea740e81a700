#pragma once

#include <string>
#include <string_view>

#include "shardmesh/notation/notation.h"

namespace shardmesh {

/// A pasted mesh or layout, tidied and classified once, in the memory that it came in.
class TidyText {
 public:
  explicit TidyText(std::string pasted);

  TextKind kind() const { return kind_; }
  /// What the reader of its notation parses, and the offset of a ParseError is into.
  const std::string& text() const { return text_; }
  /// Whether `text` is a serialized message, which may have come as hex.
  bool is_bytes() const { return is_bytes_; }
  /// For Notation::kProto. Throws InvalidArgument if the hex was cut within a byte.
  std::string_view proto() const;
  const Stated& stated() const { return stated_; }
  /// With the stated shape, if it has none.
  NotationContext complete(NotationContext context) const;

 private:
  std::string text_;
  bool is_bytes_;
  TextKind kind_{};
  Stated stated_;
};

/// As in notation.h.
Layout read_layout(const TidyText& tidied, const NotationContext& context);
Mesh read_mesh(const TidyText& tidied);

/// Throws InvalidArgument if a layout's text has given an axis another size than `given` does.
void check_stated_mesh(const Layout& read, const Mesh& given);

}  // namespace shardmesh
