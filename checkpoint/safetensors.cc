#include "shardmesh/checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/json.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

/// By DType. The format has no complex128.
constexpr std::array<std::string_view, kNumDTypes> kDTypes = {
    "BOOL", "I8",  "I16",     "I32",     "I64",         "U8",          "U16",
    "U32",  "U64", "F8_E4M3", "F8_E5M2", "F16",         "BF16",        "F32",
    "F64",  "C64", "F64",     "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F4"};

/// In the metadata, they tell a checkpoint's file from one of whole tensors.
constexpr std::string_view kMarkKey = "shardmesh";
constexpr std::string_view kMarkValue = "shards";

/// Sets the dtype and counts the shape in its elements. Returns why it cannot, if so.
std::string take_dtype(std::string_view text, Header::Entry& entry) {
  const auto* found = std::ranges::find(kDTypes, text);
  if (text == "F6_E2M3" || text == "F6_E3M2")
    return fmt::format("shardmesh has no dtype for {}; store its bytes as U8", text);
  if (found == kDTypes.end()) return fmt::format("unknown dtype {}", quote(text));
  const auto dtype = static_cast<DType>(found - kDTypes.begin());
  if (dtype == DType::kFloat4E2M1FNx2) {
    if (entry.shape.empty() || entry.shape.back() % 2 != 0) {
      return fmt::format("the rows of F4 of shape {} cut through a packed byte",
                         to_string(entry.shape));
    }
    entry.shape.back() /= 2;
  }
  entry.dtype = dtype;
  return "";
}

/// It is null, or an object of strings.
void read_metadata(const JsonValue& metadata, Header& header) {
  if (metadata.is_null()) return;
  for (const JsonValue& member : metadata.members()) {
    if (!member.is_string()) {
      fail("its metadata has {} for {}, and may have only strings", quote(member.canonical()),
           quote(member.key()));
    }
    if (member.key() == kMarkKey && member.string() == kMarkValue) {
      header.holds_shards = true;
    } else {
      header.metadata.emplace(member.key(), member.string());
    }
  }
}

Header::Entry read_entry(const JsonValue& value) {
  if (std::ssize(value.key()) > limits::kTensorNameBytes) {
    fail("its name is longer than {} bytes", limits::kTensorNameBytes);
  }
  Header::Entry entry{std::string(value.key()), DType::kUInt8, value["shape"].counts()};
  const std::string_view dtype = value["dtype"].string();
  const std::string problem = take_dtype(dtype, entry);
  check_shape("shape", entry.shape, entry.dtype);
  const Dims ends = value["data_offsets"].counts();
  if (!problem.empty()) {
    if (ends.size() != 2 || ends[1] < ends[0])
      fail("{}, and its data_offsets are no range", problem);
    entry.bytes = {ends[0], ends[1]};
    entry.foreign = {std::string(dtype), entry.bytes.size(), problem};
    return entry;
  }
  const std::int64_t bytes = num_elements(entry.shape) * size_of(entry.dtype);
  if (ends.size() != 2 || ends[1] - ends[0] != bytes) {
    fail("{} of shape {} takes {} bytes, which its data_offsets {} do not span", name(entry.dtype),
         to_string(entry.shape), bytes, quote(value["data_offsets"].canonical()));
  }
  entry.bytes = {ends[0], ends[1]};
  return entry;
}

void check_coverage(const std::vector<Header::Entry>& entries, std::int64_t data_bytes) {
  std::int64_t end = 0;
  const Header::Entry* previous = nullptr;
  for (const Header::Entry& entry : entries) {
    if (previous != nullptr && entry.bytes.start < end) {
      fail("tensor {} overlaps tensor {}", quote(entry.name), quote(previous->name));
    }
    if (entry.bytes.start > end) {
      fail("the {} bytes before tensor {} belong to no tensor", entry.bytes.start - end,
           quote(entry.name));
    }
    if (entry.bytes.stop > data_bytes) {
      fail("it is truncated, and lacks the end of tensor {}", quote(entry.name));
    }
    end = entry.bytes.stop;
    previous = &entry;
  }
  if (end < data_bytes) fail("its last {} bytes belong to no tensor", data_bytes - end);
}

}  // namespace

std::int64_t data_offset(std::string_view start, std::int64_t file_bytes) {
  if (start.starts_with("version https://git-lfs")) {
    fail("it is a Git LFS pointer; fetch its content with 'git lfs pull'");
  }
  if (std::ssize(start) < kLengthBytes) fail("it is truncated, and has only {} bytes", file_bytes);
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof(length));
  if (length > limits::kHeaderBytes) {
    if (start.starts_with("PK\3\4") || start.starts_with("\x80\2")) {
      fail("it is a zip or pickle file, as torch.save writes; convert it to safetensors");
    }
    fail(
        "it is not a safetensors file, or is damaged: its header would be {} bytes, past the "
        "limit of {}",
        length, limits::kHeaderBytes);
  }
  const std::int64_t offset = kLengthBytes + static_cast<std::int64_t>(length);
  if (offset > file_bytes) fail("it is truncated within its header of {} bytes", length);
  return offset;
}

Header parse_header(std::string_view json, std::int64_t data_bytes) {
  // The JSON parser would skip it.
  if (json.starts_with("\xef\xbb\xbf")) fail("its header starts with a byte-order mark, not '{{'");
  std::optional<JsonDocument> document;
  try {
    document.emplace(json);
  } catch (const ParseError& error) {
    fail("its header is damaged at byte {}: {}", kLengthBytes + error.offset(), error.cause());
  }
  Header header;
  for (const JsonValue& member : document->root().members()) {
    if (member.key() == kMetadataKey) {
      read_metadata(member, header);
      continue;
    }
    try {
      header.entries.push_back(read_entry(member));
    } catch (const InvalidArgument& error) {
      fail("tensor {}: {}", quote(member.key()), error.what());
    }
  }
  std::sort(header.entries.begin(), header.entries.end(), [](const auto& a, const auto& b) {
    return std::pair(a.bytes.start, a.bytes.stop) < std::pair(b.bytes.start, b.bytes.stop);
  });
  check_coverage(header.entries, data_bytes);
  return header;
}

std::string write_header(const Header& header) {
  std::string out(kLengthBytes, '\0');
  std::map<std::string, std::string> metadata = header.metadata;
  if (header.holds_shards) metadata[std::string(kMarkKey)] = kMarkValue;
  // Transformers refuses a file that does not name a framework.
  if (!header.holds_shards) metadata.emplace("format", "pt");
  std::vector<std::string> members;
  members.reserve(metadata.size());
  for (const auto& [key, value] : metadata)
    members.push_back(JsonText(key).text() + ':' + JsonText(value).text());
  out += fmt::format(R"({{"{}":{{{}}})", kMetadataKey, fmt::join(members, ","));
  for (const Header::Entry& entry : header.entries) {
    Dims shape = entry.shape;
    if (entry.dtype == DType::kComplex128) shape.push_back(2);
    if (entry.dtype == DType::kFloat4E2M1FNx2)
      (shape.empty() ? shape.emplace_back(1) : shape.back()) *= 2;
    out +=
        fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                    JsonText(entry.name).text(), kDTypes.at(static_cast<std::size_t>(entry.dtype)),
                    fmt::join(shape, ","), entry.bytes.start, entry.bytes.stop);
  }
  out += '}';
  constexpr std::int64_t kAlignment = 64;  // For readers that map the file.
  out.resize(round_up(std::ssize(out), kAlignment), ' ');
  const std::int64_t length = std::ssize(out) - kLengthBytes;
  if (length > limits::kHeaderBytes) {
    fail("{} tensors need a header past safetensors' limit of {} bytes; write fewer to a file",
         header.entries.size(), limits::kHeaderBytes);
  }
  std::memcpy(out.data(), &length, sizeof(length));
  return out;
}

}  // namespace shardmesh::checkpoint
