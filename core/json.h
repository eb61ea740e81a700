#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardmesh/core/limits.h"
#include "shardmesh/core/shape.h"

/// Writing and reading JSON. Only json.cc knows the library that does it.
namespace shardmesh {

/// One JSON value, already written as text.
class JsonText {
 public:
  using Members = std::vector<std::pair<std::string_view, JsonText>>;

  /// null
  JsonText() = default;
  // The conversions are implicit so that an object can be written as a list of pairs.
  // NOLINTBEGIN(google-explicit-constructor)
  JsonText(bool value) : text_(value ? "true" : "false") {}
  template <std::integral Integer>
  JsonText(Integer value) : text_(std::to_string(value)) {}
  JsonText(double value);
  /// Bytes that are not UTF-8 become U+FFFD.
  JsonText(std::string_view value);
  JsonText(const std::string& value) : JsonText(std::string_view(value)) {}
  JsonText(const char* value) : JsonText(std::string_view(value)) {}
  JsonText(Range range) : JsonText(Dims{range.start, range.stop}) {}
  template <class T>
  JsonText(const std::optional<T>& value) : JsonText(value ? JsonText(*value) : JsonText()) {}
  template <class T>
  JsonText(const std::vector<T>& items) : text_("[") {
    for (const T& item : items) text_.append(text_.size() > 1 ? ", " : "") += JsonText(item).text_;
    text_ += ']';
  }
  // NOLINTEND(google-explicit-constructor)

  static JsonText object(const Members& members);

  const std::string& text() const { return text_; }

 private:
  std::string text_ = "null";
};

/// What one kind of file may hold, and how its faults are worded.
struct JsonFormat {
  bool comments = false;
  std::int64_t depth = limits::kJsonDepth;
  std::int64_t most_values = limits::kIndexBytes;  ///< Keys, lists and objects count too.
  std::size_t longest_key = limits::kIndexBytes;

  // In these, {where} is the value's place, {key} its last key, and {found} its text.
  std::string_view wrong_kind = "{key} has {found} in place of {wanted}";
  std::string_view missing = "{wanted} is missing";

  std::string_view too_deep = "this nests more than {} deep";
  std::string_view too_large = "this has more than {} values";
  /// Comes before the line and column of a fault in the syntax.
  std::string_view malformed;
};

inline constexpr JsonFormat kPlainJson;

class JsonValue;

/// Parsed JSON in one flat array, for files that may be large or damaged: it takes 16 bytes for
/// each value, keeps members in their order, and refuses repeated keys.
class JsonDocument {
 public:
  enum class Kind : std::uint8_t { kCount, kString, kArray, kObject, kOther };

  /// Throws ParseError, whose message starts with `name` and gives the line and column. The format
  /// must outlive the document.
  explicit JsonDocument(std::string_view text, std::string name = "",
                        const JsonFormat& format = kPlainJson);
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

  std::string name_;
  const JsonFormat& format_;
  std::vector<Node> nodes_;
  std::string texts_;
};

/// A value of a JsonDocument, which must outlive it. Asking for what it is not throws
/// InvalidArgument, in the words of the document's format.
class JsonValue {
 public:
  using Kind = JsonDocument::Kind;

  Kind kind() const { return document_->nodes_[node_].kind; }
  bool is_null() const { return kind() == Kind::kOther && document_->text(node_) == "null"; }
  bool is_string() const { return kind() == Kind::kString; }
  /// Its name in its object. An array's items have the array's.
  std::string_view key() const { return key_; }
  /// As in "manifest.json: variants[0].grid". It searches the document, so it is for messages.
  std::string where() const;

  std::string_view string() const;
  std::string text() const { return std::string(string()); }
  bool flag() const;
  /// An integer from 0 to `most`.
  std::int64_t count(std::int64_t most = INT64_MAX) const;
  Dims counts() const;
  std::vector<JsonValue> items() const;
  std::vector<JsonValue> members() const;
  /// A member that is null counts as absent.
  std::optional<JsonValue> find(std::string_view key) const;
  JsonValue operator[](std::string_view key) const;

  /// Refuses any other key.
  void allow(const std::vector<std::string>& keys) const;
  /// Unless `holds`, says that the value is not `wanted`, such as "a list of two".
  void need(bool holds, std::string_view wanted) const;
  [[noreturn]] void refuse(std::string_view fault) const;

  /// With no spaces and with sorted keys, and without the object's own member `omitted`.
  std::string canonical(std::optional<std::string_view> omitted = {}) const;
  /// The indented text of this object, with these members set, or removed where they are null.
  std::string with(const JsonText::Members& changes) const;

 private:
  friend class JsonDocument;
  JsonValue(const JsonDocument* document, std::size_t node, std::string_view key)
      : document_(document), node_(node), key_(key) {}

  [[noreturn]] void complain(std::string_view pattern, std::string_view wanted) const;
  void write(std::string& out, std::optional<std::string_view> omitted) const;
  static void write_indented(std::string& out, const std::vector<JsonValue>& contents,
                             bool is_object, const std::string& margin);

  const JsonDocument* document_;
  std::size_t node_;
  std::string_view key_;
};

}  // namespace shardmesh
