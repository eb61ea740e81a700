#include "shardmesh/core/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

using Json = nlohmann::json;

/// The cause alone, from the message of one of the library's parse errors.
std::string_view json_fault(std::string_view message) {
  // It reads "[id] parse error at ...: syntax error while ... - cause; last read: ...".
  const std::size_t dash = message.find(" - ");
  if (dash == std::string_view::npos) return "this number is too large";
  message.remove_prefix(dash + 3);
  return message.substr(0, message.find("; last read"));
}

void write_string(std::string& out, std::string_view text) {
  const auto needs_escape = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
  if (std::any_of(text.begin(), text.end(), needs_escape)) {
    out += JsonText(text).text();
  } else {
    out.append(1, '"').append(text) += '"';
  }
}

}  // namespace

JsonText::JsonText(double value) : text_(Json(value).dump()) {}

JsonText::JsonText(std::string_view value)
    : text_(Json(value).dump(-1, ' ', false, Json::error_handler_t::replace)) {}

JsonText JsonText::object(const Members& members) {
  JsonText out;
  out.text_ = "{";
  for (const auto& member : members) {
    if (out.text_.size() > 1) out.text_ += ", ";
    out.text_.append(JsonText(member.first).text_).append(": ").append(member.second.text_);
  }
  out.text_ += '}';
  return out;
}

/// Takes the events of the library's parser.
class JsonDocument::Builder {
 public:
  Builder(JsonDocument& document, std::string_view text) : document_(document), text_(text) {}

  [[noreturn]] void fail_at(std::size_t offset, const std::string& cause) const {
    const std::string_view before = text_.substr(0, offset);
    fail_with(fmt::format("{}line {}, column {}: {}", document_.format_.malformed,
                          std::ranges::count(before, '\n') + 1, before.size() - before.rfind('\n'),
                          cause),
              cause, before.size());
  }
  [[noreturn]] void fail_limit(std::string_view pattern, std::int64_t limit) const {
    const std::string cause = fmt::format(fmt::runtime(pattern), limit);
    fail_with(cause, cause, 0);
  }

  bool null() { return add_text(Kind::kOther, "null"); }
  bool boolean(bool value) { return add_text(Kind::kOther, value ? "true" : "false"); }
  bool number_integer(std::int64_t value) { return add_text(Kind::kOther, std::to_string(value)); }
  bool number_unsigned(std::uint64_t value) {
    if (value > INT64_MAX) return add_text(Kind::kOther, std::to_string(value));
    return add({Kind::kCount, 0, static_cast<std::int64_t>(value)});
  }
  bool number_float(double /*value*/, const std::string& text) {
    return add_text(Kind::kOther, text);
  }
  bool string(const std::string& text) { return add_text(Kind::kString, text); }
  bool key(const std::string& text) {
    const std::size_t longest = document_.format_.longest_key;
    if (text.size() > longest) fail_limit("a key is longer than {} bytes; shorten it", longest);
    return string(text);
  }
  static bool binary(const Json::binary_t& /*value*/) { return false; }

  bool start_array(std::size_t /*size*/) { return open(Kind::kArray); }
  bool start_object(std::size_t /*size*/) { return open(Kind::kObject); }
  bool end_array() {
    document_.nodes_[open_.back()].size = document_.nodes_.size() - open_.back() - 1;
    open_.pop_back();
    return true;
  }
  bool end_object() {
    keys_.clear();
    for (std::size_t n = open_.back() + 1; n < document_.nodes_.size();
         n = document_.after(n + 1)) {
      keys_.push_back(document_.text(n));
    }
    std::sort(keys_.begin(), keys_.end());
    if (const auto twice = std::adjacent_find(keys_.begin(), keys_.end()); twice != keys_.end()) {
      const std::size_t last = text_.rfind(JsonText(*twice).text());
      fail_at(last, fmt::format("{} is given twice", quote(*twice)));
    }
    return end_array();
  }

  bool parse_error(std::size_t end, const std::string& /*token*/, const Json::exception& error) {
    fail_at(end - 1, std::string(json_fault(error.what())));
  }

 private:
  [[noreturn]] void fail_with(const std::string& message, const std::string& cause,
                              std::size_t offset) const {
    const std::string& name = document_.name_;
    throw ParseError(name.empty() ? message : name + ": " + message, cause, offset);
  }

  bool add(Node node) {
    const JsonFormat& format = document_.format_;
    if (std::ssize(document_.nodes_) == format.most_values)
      fail_limit(format.too_large, format.most_values);
    document_.nodes_.push_back(node);
    return true;
  }

  bool add_text(Kind kind, std::string_view text) {
    add({kind, static_cast<std::uint32_t>(text.size()), std::ssize(document_.texts_)});
    document_.texts_ += text;
    return true;
  }

  bool open(Kind kind) {
    const JsonFormat& format = document_.format_;
    if (std::ssize(open_) == format.depth) fail_limit(format.too_deep, format.depth);
    open_.push_back(document_.nodes_.size());
    return add({kind, 0, 0});
  }

  JsonDocument& document_;
  std::string_view text_;
  std::vector<std::size_t> open_;
  std::vector<std::string_view> keys_;
};

JsonDocument::JsonDocument(std::string_view text, std::string name, const JsonFormat& format)
    : name_(std::move(name)), format_(format) {
  Builder builder(*this, text);
  if (std::ssize(text) > limits::kIndexBytes)
    builder.fail_limit("this is longer than {} GiB", limits::kIndexBytes >> 30);
  // The parser would take it for the end of the text.
  if (const std::size_t zero = text.find('\0'); zero != std::string_view::npos)
    builder.fail_at(zero, "a zero byte is not JSON");
  Json::sax_parse(text, &builder, Json::input_format_t::json, /*strict=*/true, format.comments);
}

JsonValue JsonDocument::root() const { return {this, 0, ""}; }

std::string_view JsonDocument::text(std::size_t node) const {
  return std::string_view(texts_).substr(nodes_[node].value, nodes_[node].size);
}

std::size_t JsonDocument::after(std::size_t node) const {
  const bool contains = nodes_[node].kind == Kind::kArray || nodes_[node].kind == Kind::kObject;
  return node + 1 + (contains ? nodes_[node].size : 0);
}

std::string JsonValue::where() const {
  constexpr std::size_t kLongestStep = 512;
  std::string path;
  for (std::size_t outer = 0; outer != node_;) {
    const std::size_t keys = document_->nodes_[outer].kind == Kind::kObject ? 1 : 0;
    std::size_t index = 0;
    std::size_t entry = outer + 1;
    for (; document_->after(entry + keys) <= node_; ++index) entry = document_->after(entry + keys);
    path += keys == 0 ? fmt::format("[{}]", index)
                      : fmt::format("{}{}", outer == 0 ? "" : ".",
                                    document_->text(entry).substr(0, kLongestStep));
    outer = entry + keys;
  }
  const std::string& name = document_->name_;
  return name + (name.empty() || path.empty() ? "" : ": ") + path;
}

void JsonValue::refuse(std::string_view fault) const { fail("{}: {}", where(), fault); }

void JsonValue::complain(std::string_view pattern, std::string_view wanted) const {
  const bool shows_text = pattern.find("{found}") != std::string_view::npos;
  throw InvalidArgument(fmt::format(fmt::runtime(pattern), fmt::arg("where", where()),
                                    fmt::arg("key", node_ == 0 ? "the text" : quote(key_)),
                                    fmt::arg("found", shows_text ? quote(canonical()) : ""),
                                    fmt::arg("wanted", wanted)));
}

void JsonValue::need(bool holds, std::string_view wanted) const {
  if (!holds) complain(document_->format_.wrong_kind, wanted);
}

void JsonValue::allow(const std::vector<std::string>& keys) const {
  for (const JsonValue& member : members()) {
    if (contains(keys, member.key_)) continue;
    const std::optional<std::string> meant = closest(member.key_, keys);
    refuse(fmt::format("unknown key {}; {}", quote(member.key_),
                       meant ? fmt::format("did you mean '{}'?", *meant)
                             : fmt::format("use {}", fmt::join(keys, ", "))));
  }
}

bool JsonValue::flag() const {
  const std::string_view text = kind() == Kind::kOther ? document_->text(node_) : "";
  need(text == "true" || text == "false", "true or false");
  return text == "true";
}

std::string_view JsonValue::string() const {
  need(kind() == Kind::kString, "a string");
  return document_->text(node_);
}

std::int64_t JsonValue::count(std::int64_t most) const {
  const std::int64_t value = document_->nodes_[node_].value;
  if (kind() == Kind::kCount && value <= most) return value;
  complain(document_->format_.wrong_kind, most == INT64_MAX
                                              ? "a whole number below 2^63"
                                              : fmt::format("a whole number from 0 to {}", most));
}

Dims JsonValue::counts() const {
  Dims values;
  for (const JsonValue& item : items()) values.push_back(item.count());
  return values;
}

std::vector<JsonValue> JsonValue::items() const {
  need(kind() == Kind::kArray, "a list");
  std::vector<JsonValue> values;
  for (std::size_t n = node_ + 1; n < document_->after(node_); n = document_->after(n)) {
    values.push_back({document_, n, key_});
  }
  return values;
}

std::vector<JsonValue> JsonValue::members() const {
  need(kind() == Kind::kObject, "an object");
  std::vector<JsonValue> values;
  for (std::size_t n = node_ + 1; n < document_->after(node_); n = document_->after(n + 1)) {
    values.push_back({document_, n + 1, document_->text(n)});
  }
  return values;
}

std::optional<JsonValue> JsonValue::find(std::string_view key) const {
  need(kind() == Kind::kObject, "an object");
  for (std::size_t n = node_ + 1; n < document_->after(node_); n = document_->after(n + 1)) {
    const JsonValue member(document_, n + 1, document_->text(n));
    if (member.key_ == key && !member.is_null()) return member;
  }
  return std::nullopt;
}

JsonValue JsonValue::operator[](std::string_view key) const {
  const std::optional<JsonValue> member = find(key);
  if (!member) complain(document_->format_.missing, quote(key));
  return *member;
}

std::string JsonValue::canonical(std::optional<std::string_view> omitted) const {
  std::string out;
  write(out, omitted);
  return out;
}

void JsonValue::write(std::string& out, std::optional<std::string_view> omitted) const {
  if (kind() == Kind::kCount) {
    out += std::to_string(count());
  } else if (kind() == Kind::kString) {
    write_string(out, string());
  } else if (kind() == Kind::kOther) {
    out += document_->text(node_);
  } else if (kind() == Kind::kArray) {
    out += '[';
    for (std::size_t n = node_ + 1; n < document_->after(node_); n = document_->after(n)) {
      if (n > node_ + 1) out += ',';
      JsonValue(document_, n, key_).write(out, std::nullopt);
    }
    out += ']';
  } else {
    std::vector<JsonValue> sorted = members();
    std::erase_if(sorted, [&](const JsonValue& member) { return member.key_ == omitted; });
    std::sort(sorted.begin(), sorted.end(),
              [](const JsonValue& a, const JsonValue& b) { return a.key_ < b.key_; });
    out += '{';
    for (const JsonValue& member : sorted) {
      if (&member != sorted.data()) out += ',';
      write_string(out, member.key_);
      member.write(out += ':', std::nullopt);
    }
    out += '}';
  }
}

std::string JsonValue::with(const JsonText::Members& changes) const {
  const JsonDocument changed(JsonText::object(changes).text());
  const std::vector<JsonValue> fresh = changed.root().members();
  std::vector<JsonValue> kept = members();
  for (const JsonValue& member : fresh) {
    const auto old = std::ranges::find(kept, member.key_, &JsonValue::key_);
    const auto place = old == kept.end() ? old : kept.erase(old);
    if (!member.is_null()) kept.insert(place, member);
  }
  std::string out;
  write_indented(out, kept, /*is_object=*/true, "\n");
  return out + '\n';
}

void JsonValue::write_indented(std::string& out, const std::vector<JsonValue>& contents,
                               bool is_object, const std::string& margin) {
  const std::string deeper = margin + "  ";
  out += is_object ? '{' : '[';
  for (const JsonValue& inner : contents) {
    out += (&inner == contents.data() ? "" : ",") + deeper;
    if (is_object) out += JsonText(inner.key_).text() + ": ";
    if (inner.kind() == Kind::kObject) {
      write_indented(out, inner.members(), true, deeper);
    } else if (inner.kind() == Kind::kArray) {
      write_indented(out, inner.items(), false, deeper);
    } else {
      inner.write(out, std::nullopt);
    }
  }
  out += (contents.empty() ? "" : margin) + (is_object ? '}' : ']');
}

}  // namespace shardmesh
