// Pickled::to_state, which knows how Python pickles plain values.

#include <bit>

#include "shardmesh/checkpoint/dcp/pickle.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint::dcp {
namespace {

/// From little-endian two's complement.
State::BigInteger to_big_integer(std::string_view bytes) {
  const bool negative = static_cast<signed char>(bytes.back()) < 0;
  std::vector<std::uint8_t> size(bytes.begin(), bytes.end());
  bool carry = true;
  for (std::size_t i = 0; negative && i < size.size(); ++i) {
    size[i] = static_cast<std::uint8_t>(~size[i] + (carry ? 1 : 0));
    carry = carry && size[i] == 0;
  }
  return {
      fmt::format("{}0x{:02x}", negative ? "-" : "", fmt::join(size.rbegin(), size.rend(), ""))};
}

/// Protocol 2 has no bytes, and stores the text that has them as its code points.
State::Bytes from_code_points(std::string_view text) {
  State::Bytes bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto first = static_cast<std::uint8_t>(text[i]);
    if (first >= 0x80 && ((first & 0xfe) != 0xc2 || ++i == text.size()))
      fail("its pickle has malformed bytes");
    bytes.data += static_cast<char>(first < 0x80 ? first : first << 6 | (text[i] & 0x3f));
  }
  return bytes;
}

}  // namespace

class Pickled::Converter {
 public:
  explicit Converter(std::size_t bytes) : budget_(64 * static_cast<std::int64_t>(bytes)) {}

  State convert(const Pickled& object, std::int64_t depth) {
    // Objects may be shared, or contain themselves.
    budget_ -= 16 + object.node().size;
    if (budget_ < -(1 << 24) || depth > limits::kStateDepth)
      fail("it is nested too deep, or repeats its parts too often");
    const std::int64_t bits = object.node().value;
    switch (object.kind()) {
      case Kind::kNone:
        return {};
      case Kind::kBool:
        return bits != 0;
      case Kind::kInteger:
        return bits;
      case Kind::kBigInteger:
        return to_big_integer(object.bytes());
      case Kind::kFloat:
        return std::bit_cast<double>(bits);
      case Kind::kText:
        return std::string(object.bytes());
      case Kind::kBytes:
        return State::Bytes{std::string(object.bytes())};
      case Kind::kList:
        return items(object, depth);
      case Kind::kTuple:
        return State::Tuple{items(object, depth)};
      case Kind::kDict:
        return entries(object, 0, depth);
      case Kind::kSet:
        refuse("set");
      default:
        return made(object, depth);
    }
  }

 private:
  [[noreturn]] static void refuse(std::string_view kind) {
    fail("it is a pickled {}, which only running its code could make", quote(kind));
  }

  State::List items(const Pickled& object, std::int64_t depth) {
    State::List list;
    for (std::size_t i = 0; i < object.size(); ++i) list.push_back(convert(object[i], depth + 1));
    return list;
  }

  State::Dict entries(const Pickled& object, std::size_t first, std::int64_t depth) {
    State::Dict dict;
    for (std::size_t i = first; i + 1 < object.list().size(); i += 2)
      dict.push_back({convert(object.at(i), depth + 1), convert(object.at(i + 1), depth + 1)});
    return dict;
  }

  State made(const Pickled& object, std::int64_t depth) {
    const std::string_view name = object.name();
    const std::string_view module =
        (object.kind() == Kind::kCall ? object.at(0) : object).at(0).text();
    const std::string full =
        fmt::format("{}.{}", module == "__builtin__" ? "builtins" : module, name);
    if (object.kind() != Kind::kCall) refuse(full);
    const Pickled arguments = object.arguments();
    if (full == "collections.OrderedDict" || full == "collections.defaultdict")
      return entries(object, 3, depth);
    if (full == "collections.Counter" || full == "torch.Size")
      return convert(arguments[0], depth + 1);
    if (full == "builtins.bytes" && arguments.size() == 0) return State::Bytes();
    if (full == "_codecs.encode" && arguments[1].text() == "latin1") {
      budget_ -= arguments[0].node().size;
      return from_code_points(arguments[0].text());
    }
    if (full == "builtins.complex" && arguments[0].kind() == Kind::kFloat &&
        arguments[1].kind() == Kind::kFloat) {
      return std::complex(std::bit_cast<double>(arguments[0].node().value),
                          std::bit_cast<double>(arguments[1].node().value));
    }
    refuse(full);
  }

  std::int64_t budget_;
};

State Pickled::to_state() const { return Converter(pickle_->bytes_.size()).convert(*this, 0); }

}  // namespace shardmesh::checkpoint::dcp
