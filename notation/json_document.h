#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/core/shape.h"

namespace shardmesh {

class JsonValue;

/// Parsed JSON in one flat array, for files that may be large or damaged: it takes 16 bytes for
/// each value, keeps members in their order, and refuses repeated keys and deep nesting.
class JsonDocument {
 public:
  enum class Kind : std::uint8_t { kCount, kString, kArray, kObject, kOther };

  /// Throws ParseError, whose message gives the line and column.
  explicit JsonDocument(std::string_view text);
  JsonDocument(const JsonDocument&) = delete;
  JsonDocument& operator=(const JsonDocument&) = delete;

  JsonValue root() const;

 private:
  friend class JsonValue;
  class Builder;

  /// A container's contents follow it; an object's as a string and a value for each member.
  struct Node {
    Kind kind;
    std::uint32_t size;  // Of the text, or of the contents in nodes.
    std::int64_t value;  // A count, or where the text is in `texts_`.
  };

  std::string_view text(std::size_t node) const;
  std::size_t after(std::size_t node) const;

  std::vector<Node> nodes_;
  std::string texts_;
};

/// A value of a JsonDocument, which must outlive it. Asking for what it is not throws
/// InvalidArgument, naming its key.
class JsonValue {
 public:
  using Kind = JsonDocument::Kind;

  Kind kind() const { return document_->nodes_[node_].kind; }
  /// Its name in its object. An array's items have the array's.
  std::string_view key() const { return key_; }

  std::string_view string() const;
  /// An integer from 0 to 2^63 - 1.
  std::int64_t count() const;
  Dims counts() const;
  std::vector<JsonValue> items() const;
  std::vector<JsonValue> members() const;
  std::optional<JsonValue> find(std::string_view key) const;
  JsonValue operator[](std::string_view key) const;

  /// With no spaces and with sorted keys, and without the object's own member `omitted`.
  std::string canonical(std::optional<std::string_view> omitted = {}) const;

 private:
  friend class JsonDocument;
  JsonValue(const JsonDocument* document, std::size_t node, std::string_view key)
      : document_(document), node_(node), key_(key) {}

  void need(Kind kind, std::string_view noun) const;
  void write(std::string& out, std::optional<std::string_view> omitted) const;

  const JsonDocument* document_;
  std::size_t node_;
  std::string_view key_;
};

}  // namespace shardmesh
