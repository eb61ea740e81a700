#include "shardmesh/cli/values.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <numeric>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/literal.h"
#include "shardmesh/notation/pasted.h"

namespace shardmesh::cli {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

std::string lower(std::string_view text) {
  std::string out(text);
  for (char& c : out) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return out;
}

/// Reads a number and a unit. `bits` allows "Gb" for gigabits.
std::int64_t read_quantity(std::string_view text, bool bits) {
  Scanner in("Size", text);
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

Dims read_shape(std::string_view text) {
  Scanner in("Shape", text);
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
  constexpr std::array<Alias, 17> kAliases = {{{"bf16", "bfloat16"},
                                               {"b8", "bool"},
                                               {"f8e4m3fnuz", "float8_e4m3fnuz"},
                                               {"f8e5m2fnuz", "float8_e5m2fnuz"},
                                               {"f8e8m0fnu", "float8_e8m0fnu"},
                                               {"f4e2m1fnx2", "float4_e2m1fn_x2"},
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

  std::string text = lower(unwrap(std::string(pasted)));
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

std::int64_t read_bytes(std::string_view text) { return read_quantity(text, false); }

std::int64_t read_speed(std::string_view text) {
  if (text.ends_with("/s") || text.ends_with("ps")) text.remove_suffix(2);
  const std::int64_t speed = read_quantity(text, true);
  if (speed == 0) Scanner("Speed", text).fail("this is no speed; give one such as 50GB/s");
  return speed;
}

std::vector<std::int32_t> read_hosts(std::string_view text) {
  Scanner in("Hosts", text);
  std::vector<std::int32_t> hosts;
  do {
    // The list may be nested like the mesh.
    while (in.accept_spaced("[") || in.accept_spaced("(")) continue;
    const std::size_t offset = in.offset();
    if (std::ssize(hosts) == limits::kDevices) in.fail("there are too many devices");
    const std::optional<std::int64_t> host = parse_integer(in.word());
    if (!host || *host > limits::kDevices) {
      in.fail_at(offset, "this is neither a count, as in 2, nor each device's host, as in 0,0,1,1");
    }
    hosts.push_back(static_cast<std::int32_t>(*host));
    while (in.accept_spaced("]") || in.accept_spaced(")")) continue;
  } while (in.accept_spaced(","));
  in.expect_end();
  if (hosts.size() > 1) return hosts;
  if (hosts[0] == 0) in.fail_at(0, "there must be at least 1 host");
  hosts.resize(hosts[0]);
  std::iota(hosts.begin(), hosts.end(), 0);
  return hosts;
}

}  // namespace shardmesh::cli
