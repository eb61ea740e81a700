#include "shardmesh/notation/pasted.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/literal.h"

namespace shardmesh {
namespace {

constexpr std::string_view kSpaces = " \t\r\n";
constexpr std::size_t kNowhere = std::string_view::npos;

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

std::string lower(std::string_view text) {
  std::string out(text);
  for (char& c : out) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return out;
}

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  std::string out;
  std::size_t start = 0;
  for (std::size_t at = text.find(from); at != kNowhere; at = text.find(from, start)) {
    out.append(text, start, at - start).append(to);
    start = at + from.size();
  }
  if (start > 0) text = out.append(text, start);
}

void append_utf8(std::string& out, unsigned point) {
  constexpr std::array<unsigned, 4> kLeads = {0, 0xc0, 0xe0, 0xf0};
  const unsigned tail = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  out += static_cast<char>(kLeads.at(tail) | (point >> (6 * tail)));
  for (unsigned k = tail; k-- > 0;) out += static_cast<char>(0x80U | ((point >> (6 * k)) & 0x3fU));
}

std::string decode_utf16(std::string_view bytes, bool big_endian) {
  if (bytes.size() % 2 != 0) fail("Text: this UTF-16 ends in half a character; save it as UTF-8");
  const auto unit = [&](std::size_t i) {
    const unsigned first = static_cast<unsigned char>(bytes[i]);
    const unsigned second = static_cast<unsigned char>(bytes[i + 1]);
    return big_endian ? first << 8U | second : second << 8U | first;
  };
  std::string out;
  for (std::size_t i = 0; i < bytes.size(); i += 2) {
    unsigned point = unit(i);
    if (point >> 10U == 0x36 && i + 2 < bytes.size() && unit(i + 2) >> 10U == 0x37) {
      i += 2;
      point = 0x10000 + ((point & 0x3ffU) << 10U) + (unit(i) & 0x3ffU);
    }
    append_utf8(out, point);
  }
  return out;
}

/// Undoes what word processors, web pages and chats do to text.
void straighten(std::string& text) {
  for (const char* space : {"\u00a0", "\u2009", "\u202f"}) replace_all(text, space, " ");
  for (const char* unseen : {"\u200b", "\ufeff"}) replace_all(text, unseen, "");
  // Beside straight quotes, curly ones are part of a name.
  if (text.find_first_of("'\"") != kNowhere) return;
  for (const char* mark : {"\u2018", "\u2019"}) replace_all(text, mark, "'");
  for (const char* mark : {"\u201c", "\u201d"}) replace_all(text, mark, "\"");
}

/// The inside of a string literal whose quotes are `mark`.
std::string unescape(std::string_view text, char mark) {
  std::string out;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char next = text[i] == '\\' && i + 1 < text.size() ? text[i + 1] : '\0';
    const bool escape = next == mark || next == '\\' || next == 'n' || next == 'r';
    out += !escape ? text[i] : next == 'n' ? '\n' : next == 'r' ? '\r' : next;
    if (escape) ++i;
  }
  return out;
}

/// The argument of a call that only wraps text.
std::optional<std::string_view> call_argument(std::string_view text) {
  Scanner in("Text", text);
  const std::string_view name = literal::read_dotted(in);
  if (!in.accept_spaced("(") || !text.ends_with(')')) return std::nullopt;
  const std::string_view argument = in.rest().substr(0, in.rest().size() - 1);
  if (name == "from_string") return argument;
  // JAX's Mesh('x': 2) is no wrapper.
  const bool is_literal = argument.size() > 1 && argument.front() == argument.back() &&
                          (argument.front() == '\'' || argument.front() == '"');
  return is_literal && (name == "Layout" || name == "Mesh") ? std::optional(argument)
                                                            : std::nullopt;
}

/// `text` without its outermost wrapper, if it has one.
std::optional<std::string> peel(std::string_view text) {
  if (text.size() < 2) return std::nullopt;
  if (text.starts_with("```") && text.ends_with("```") && text.size() >= 6) {
    text = text.substr(3, text.size() - 6);
    // A language's name may follow the opening fence.
    const std::size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz\r");
    return std::string(end != kNowhere && text[end] == '\n' ? text.substr(end) : text);
  }
  if ((text.starts_with("//") || text.starts_with("# ")) && text.find('\n') != kNowhere) {
    return std::string(text.substr(text.find('\n')));
  }
  for (const std::string_view repr : {"<Layout ", "<Mesh "}) {
    if (!text.starts_with(repr) || !text.ends_with('>')) continue;
    return std::string(text.substr(repr.size(), text.size() - repr.size() - 1));
  }
  const char last = text.back();
  const std::string_view inside = text.substr(1, text.size() - 2);
  if (last == ',' || last == ';') return std::string(text.substr(0, text.size() - 1));
  if (last == text.front() && last == '`') return std::string(inside);
  if (last == text.front() && (last == '\'' || last == '"')) return unescape(inside, last);
  if (const auto argument = call_argument(text)) return std::string(*argument);
  return std::nullopt;
}

/// Reads a number and a unit. `bits` allows "Gb" for gigabits.
std::int64_t read_quantity(std::string_view text, std::string_view what, bool bits) {
  Scanner in(what, text);
  long double value = static_cast<long double>(in.count("a number"));
  if (in.accept(".")) {
    const std::size_t start = in.offset();
    const auto fraction = static_cast<long double>(in.count("a fraction"));
    value += fraction / std::pow(10.0L, static_cast<long double>(in.offset() - start));
  }
  in.skip_spaces();
  const std::size_t offset = in.offset();
  const std::string_view spelt = in.rest();
  std::string unit = lower(spelt);
  const std::size_t power = unit.empty() ? kNowhere : std::string_view("kmgtp").find(unit[0]);
  if (power != kNowhere) {
    const bool binary = unit.size() > 1 && unit[1] == 'i';
    value *= std::pow(binary ? 1024.0L : 1000.0L, static_cast<long double>(power + 1));
    if (unit.size() == 1) {
      in.fail_at(offset, fmt::format("this may count in 1000s or in 1024s; write {0}B or {0}iB",
                                     static_cast<char>(std::toupper(unit[0]))));
    }
    unit.erase(0, binary ? 2 : 1);
  }
  if (bits && (unit == "bit" || (unit == "b" && spelt.back() == 'b'))) {
    value /= 8;
  } else if (!unit.empty() && unit != "b" && unit != "byte" && unit != "bytes") {
    in.fail_at(offset, "expected a unit such as B, kB, MB, GB, KiB, MiB or GiB");
  }
  if (value > static_cast<long double>(limits::kTensorBytes)) in.fail_at(0, "this is above 2^60");
  if (spelt.empty() && value != std::floor(value)) in.fail_at(0, "a fraction needs a unit");
  return std::llround(value);
}

}  // namespace

std::string decode_text(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe")) return decode_utf16(bytes.substr(2), false);
  if (bytes.starts_with("\xfe\xff")) return decode_utf16(bytes.substr(2), true);
  return std::string(bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0));
}

std::string unwrap(std::string_view pasted) {
  constexpr int kMostWrappers = 16;
  std::string text = decode_text(pasted);
  straighten(text);
  for (int i = 0; i < kMostWrappers; ++i) {
    std::optional<std::string> inner = peel(trim(text));
    if (!inner) break;
    text = std::move(*inner);
  }
  return std::string(trim(text));
}

Dims read_shape(std::string_view pasted, std::string_view what) {
  const std::string text = unwrap(pasted);
  Scanner in(what, text);
  literal::read_keyword(in);
  for (const char* wrapper : {"torch.Size", "Size", "tf.TensorShape", "TensorShape"}) {
    in.accept(wrapper);
  }
  std::vector<std::string_view> closers;
  while (closers.size() < 2) {
    const std::string_view close = literal::accept_bracket(in);
    if (close.empty()) break;
    closers.insert(closers.begin(), close);
  }
  Dims shape;
  const auto at_end = [&] {
    return closers.empty() ? in.done() : in.rest().starts_with(closers[0]);
  };
  for (bool needed = closers.empty(); needed || !at_end();) {
    const std::size_t offset = in.offset();
    if (std::ssize(shape) == limits::kTensorRank) in.fail("there are too many dimensions");
    if (in.accept("None") || in.accept("-") || in.accept("?")) {
      in.fail_at(offset, "this is unknown or negative; give the real number, 0 or more");
    }
    shape.push_back(in.count("a size"));
    if (text[offset] == '0' && in.offset() > offset + 1) {
      in.fail_at(offset, "a size cannot start with 0; write 1024 and not 1,024");
    }
    needed = in.accept_spaced("x") || in.accept("X") || in.accept("*") || in.accept("\u00d7");
    if (!needed) in.accept(",");
    in.skip_spaces();
  }
  for (const std::string_view close : closers) literal::expect(in, close);
  in.expect_end();
  return shape;
}

DType read_dtype(std::string_view pasted) {
  using Alias = std::pair<std::string_view, std::string_view>;
  constexpr std::array<Alias, 12> kAliases = {{{"bf16", "bfloat16"},
                                               {"half", "float16"},
                                               {"double", "float64"},
                                               {"pred", "bool"},
                                               {"bool_", "bool"},
                                               {"cfloat", "complex64"},
                                               {"cdouble", "complex128"},
                                               {"f8e4m3fn", "float8_e4m3fn"},
                                               {"f8_e4m3", "float8_e4m3fn"},
                                               {"f8e5m2", "float8_e5m2"},
                                               {"f8_e5m2", "float8_e5m2"},
                                               {"long", "int64"}}};
  constexpr std::array<Alias, 6> kFamilies = {{{"fp", "float"},
                                               {"f", "float"},
                                               {"i", "int"},
                                               {"s", "int"},
                                               {"u", "uint"},
                                               {"c", "complex"}}};

  std::string text = lower(unwrap(pasted));
  if (const std::size_t open = text.find('\''); open != kNowhere) {  // <dtype: 'float32'>
    text = text.substr(open + 1, text.find('\'', open + 1) - open - 1);
  } else if (text.starts_with("dtype(") && text.ends_with(')')) {
    text = text.substr(6, text.size() - 7);
  }
  const bool from_torch = text.find("torch.") != kNowhere;
  text.erase(0, text.find_last_of(".=") + 1);
  if (text == "float" || text == "int") {
    if (from_torch) return parse_dtype(text + "32");
    fail("dtype '{0}' is 32 bits in PyTorch and 64 in NumPy; write {0}32 or {0}64", text);
  }
  if (text == "fp8" || text == "float8") {
    fail("dtype '{}' has two formats; write float8_e4m3fn or float8_e5m2", text);
  }
  for (const Alias& alias : kAliases) {
    if (text == alias.first) return parse_dtype(alias.second);
  }
  for (const Alias& family : kFamilies) {
    if (!text.starts_with(family.first)) continue;
    const std::string full = std::string(family.second) + text.substr(family.first.size());
    for (int t = 0; t < kNumDTypes; ++t) {
      if (name(static_cast<DType>(t)) == full) return static_cast<DType>(t);
    }
  }
  return parse_dtype(text);
}

std::int64_t read_bytes(std::string_view pasted, std::string_view what) {
  return read_quantity(unwrap(pasted), what, false);
}

std::int64_t read_speed(std::string_view pasted, std::string_view what) {
  std::string text = unwrap(pasted);
  if (text.ends_with("/s") || text.ends_with("ps")) text.resize(text.size() - 2);
  const std::int64_t speed = read_quantity(text, what, true);
  if (speed == 0) fail("{}: {} is no speed; give one such as 50GB/s", what, quote(pasted));
  return speed;
}

}  // namespace shardmesh
