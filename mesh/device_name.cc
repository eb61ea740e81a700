#include "shardmesh/mesh/device_name.h"

#include <algorithm>
#include <cctype>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

bool is_identifier(std::string_view text) {
  const auto letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  return !text.empty() && letter(text[0]) && std::all_of(text.begin(), text.end(), [&](char c) {
    return letter(c) || c == '_' || (c >= '0' && c <= '9');
  });
}

std::optional<std::int32_t> parse_index(std::string_view text) {
  const auto value = parse_integer(text);
  if (!value || text[0] == '-' || *value > INT32_MAX) return std::nullopt;
  return static_cast<std::int32_t>(*value);
}

bool strip(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

/// Reads the last part: "device:TYPE:I" or "TYPE:I".
bool parse_device(std::string_view part, DeviceName& name) {
  const bool explicit_type = strip(part, "device:");
  const std::size_t colon = part.find(':');
  if (colon == std::string_view::npos) return false;
  name.type = part.substr(0, colon);
  if (!explicit_type) {
    const std::string_view spelt = name.type;
    for (const std::string_view known : {"CPU", "GPU", "TPU"}) {
      if (name.has_type(known)) name.type = known;
    }
    if (name.type.data() == spelt.data()) return false;
  }
  const auto index = parse_index(part.substr(colon + 1));
  name.index = index.value_or(0);
  return index && is_identifier(name.type);
}

}  // namespace

std::optional<DeviceName> DeviceName::try_parse(std::string_view text) {
  if (std::ssize(text) > limits::kNameBytes) return std::nullopt;
  DeviceName name;
  std::optional<std::int32_t> replica;
  strip(text, "/");
  for (std::size_t slash = text.find('/'); slash != std::string_view::npos;
       slash = text.find('/')) {
    std::string_view part = text.substr(0, slash);
    text.remove_prefix(slash + 1);
    if (name.job.empty() && strip(part, "job:")) {
      name.job = part;
      if (!is_identifier(part)) return std::nullopt;
    } else if (!replica && strip(part, "replica:")) {
      replica = parse_index(part);
      if (!replica) return std::nullopt;
    } else if (!name.task && strip(part, "task:")) {
      name.task = parse_index(part);
      if (!name.task) return std::nullopt;
    } else {
      return std::nullopt;
    }
  }
  name.replica = replica.value_or(0);
  if (!parse_device(text, name)) return std::nullopt;
  return name;
}

DeviceName DeviceName::parse(std::string_view text) {
  const std::optional<DeviceName> name = try_parse(text);
  if (!name) {
    fail(
        "Mesh: {} is not a device name; write it like 'GPU:0' or "
        "'/job:worker/replica:0/task:0/device:GPU:0'",
        quote(text));
  }
  return *name;
}

std::string DeviceName::to_string() const {
  return fmt::format("/job:{}/replica:{}/task:{}/device:{}:{}", job.empty() ? "localhost" : job,
                     replica, task.value_or(0), type, index);
}

bool DeviceName::has_type(std::string_view other) const {
  return std::equal(type.begin(), type.end(), other.begin(), other.end(),
                    [](unsigned char a, unsigned char b) { return toupper(a) == toupper(b); });
}

}  // namespace shardmesh
