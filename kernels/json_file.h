#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardmesh/kernels/call.h"
#include "shardmesh/notation/json.h"

namespace shardmesh::kernels {

/// A value in one of a package's JSON files. Every fault is an InvalidArgument that says where.
class JsonNode {
 public:
  /// Refuses repeated keys, and text that is far larger or deeper than any package's.
  static JsonNode parse(std::string_view file, std::string_view text);

  /// As in "manifest.json: variants[0].grid".
  std::string where() const;
  [[noreturn]] void refuse(std::string_view fault) const;

  bool is_text() const;
  std::string text() const;
  Number number() const;
  bool flag() const;
  std::int64_t count(std::int64_t most) const;
  std::vector<JsonNode> items() const;
  /// In the file's order.
  std::vector<std::pair<std::string, JsonNode>> members() const;

  std::optional<JsonNode> find(const std::string& key) const;
  JsonNode operator[](const std::string& key) const;
  /// The members of an object that may be left out.
  std::vector<std::pair<std::string, JsonNode>> members_of(const std::string& key) const;
  /// Refuses any other key.
  void allow(std::initializer_list<std::string_view> keys) const;

  /// The indented text of this object, with these members set.
  std::string with(const JsonText::Members& changes) const;

 private:
  struct Value;
  explicit JsonNode(std::shared_ptr<const Value> value) : value_(std::move(value)) {}

  std::shared_ptr<const Value> value_;
};

}  // namespace shardmesh::kernels
