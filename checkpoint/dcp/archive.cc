#include "shardmesh/checkpoint/dcp/archive.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "shardmesh/checkpoint/dcp/pickle.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint::dcp {
namespace {

[[noreturn]] void refuse() { fail("its archive is damaged, or is not one that torch.save wrote"); }

/// A little-endian field of a record.
std::int64_t field(std::string_view record, std::size_t at, std::size_t bytes) {
  std::int64_t value = 0;
  if (at + bytes > record.size()) refuse();
  std::memcpy(&value, record.data() + at, bytes);
  if (value < 0) refuse();
  return value;
}

/// The offsets of fields are those of PKWARE's APPNOTE, section 4.3.
class Zip {
 public:
  Zip(const ReadBytes& read, Range archive) : read_(read), archive_(archive) {
    constexpr std::int64_t kUsualTail = 1024;
    constexpr std::size_t kEnd = 22;
    constexpr std::size_t kLongEnd = 56 + 20 + kEnd;
    tail_start_ = std::max<std::int64_t>(archive.size() - kUsualTail, 0);
    tail_ = read({archive.start + tail_start_, archive.stop});
    const auto last = [&](std::size_t bytes) {
      return std::string_view(tail_).substr(tail_.size() - std::min(bytes, tail_.size()));
    };
    if (!last(kEnd).starts_with("PK\5\6")) refuse();
    const bool is_long = last(kLongEnd).starts_with("PK\6\6");
    list(is_long ? take(field(last(kLongEnd), 48, 8), field(last(kLongEnd), 40, 8))
                 : take(field(last(kEnd), 16, 4), field(last(kEnd), 12, 4)));
  }

  /// In the file. The name lacks the one folder that all members are in.
  Range find(const std::string& name) const {
    constexpr std::int64_t kHeader = 30;
    const auto member = members_.find(name);
    if (member == members_.end()) fail("its archive has no {}", quote(name));
    const auto [offset, bytes] = member->second;
    const std::string header = take(offset, kHeader);
    if (!header.starts_with("PK\3\4")) refuse();
    if (field(header, 8, 2) != 0) fail("its archive is compressed");
    return within(offset + kHeader + field(header, 26, 2) + field(header, 28, 2), bytes);
  }

  std::string pickle() const {
    const Range bytes = find("data.pkl");
    if (bytes.size() > limits::kValueBytes) fail("its pickle is too long");
    return read_(bytes);
  }

  void check_byte_order() const {
    const auto order = members_.find("byteorder");
    if (order != members_.end() && order->second.second != std::ssize(std::string_view("little")))
      fail("it was saved on a big-endian machine");
  }

 private:
  Range within(std::int64_t offset, std::int64_t bytes) const {
    if (offset > archive_.size() || bytes > archive_.size() - offset) refuse();
    return {archive_.start + offset, archive_.start + offset + bytes};
  }

  std::string take(std::int64_t offset, std::int64_t bytes) const {
    const Range range = within(offset, bytes);
    if (bytes > limits::kHeaderBytes) refuse();
    return offset >= tail_start_ ? tail_.substr(offset - tail_start_, bytes) : read_(range);
  }

  void list(std::string_view directory) {
    constexpr std::size_t kEntry = 46;
    constexpr std::int64_t kElsewhere = 0xffffffff;
    while (!directory.empty()) {
      const std::size_t name_bytes = field(directory, 28, 2);
      const std::size_t all =
          kEntry + name_bytes + field(directory, 30, 2) + field(directory, 32, 2);
      if (!directory.starts_with("PK\1\2") || all > directory.size()) refuse();
      // The size, the compressed size and the offset. The first extra field has the large ones.
      std::array numbers = {field(directory, 24, 4), field(directory, 20, 4),
                            field(directory, 42, 4)};
      std::size_t extra = kEntry + name_bytes + 4;
      for (std::int64_t& number : numbers) {
        if (number == kElsewhere) number = field(directory, std::exchange(extra, extra + 8), 8);
      }
      const std::string_view name = directory.substr(kEntry, name_bytes);
      members_.emplace(name.substr(name.find('/') + 1), std::pair(numbers[2], numbers[0]));
      directory.remove_prefix(all);
    }
  }

  const ReadBytes& read_;
  Range archive_;
  std::int64_t tail_start_;
  std::string tail_;
  std::map<std::string, std::pair<std::int64_t, std::int64_t>> members_;  // Offsets and sizes.
};

/// The classes of storage that imply a dtype. With any other, the dtype follows as an argument.
constexpr std::array<std::pair<std::string_view, std::string_view>, 12> kStorages = {{
    {"BoolStorage", "bool"},
    {"ByteStorage", "uint8"},
    {"CharStorage", "int8"},
    {"ShortStorage", "int16"},
    {"IntStorage", "int32"},
    {"LongStorage", "int64"},
    {"HalfStorage", "float16"},
    {"BFloat16Storage", "bfloat16"},
    {"FloatStorage", "float32"},
    {"DoubleStorage", "float64"},
    {"ComplexFloatStorage", "complex64"},
    {"ComplexDoubleStorage", "complex128"},
}};

std::string_view dtype_in(const Pickled& arguments, bool is_explicit) {
  if (is_explicit) return arguments[6].name();
  const std::string_view storage = arguments[0].arguments()[1].name();
  const auto* found = std::ranges::find(kStorages, storage, [](auto& pair) { return pair.first; });
  return found != kStorages.end() ? found->second : storage;
}

}  // namespace

Elements find_elements(const ReadBytes& read, Range archive, DType dtype, const Dims& shape) {
  const Zip zip(read, archive);
  zip.check_byte_order();
  const Pickle pickle(zip.pickle());
  Pickled tensor = pickle.root();
  if (tensor.name().starts_with("_rebuild_parameter")) tensor = tensor.arguments()[0];
  // A tensor that has attributes of its own.
  const bool is_typed =
      tensor.name() == "_rebuild_from_type_v2" && tensor.arguments()[1].name() == "Tensor";
  const std::string_view maker = (is_typed ? tensor.arguments()[0] : tensor).name();
  const Pickled arguments = is_typed ? tensor.arguments()[2] : tensor.arguments();
  if (maker != "_rebuild_tensor_v2" && maker != "_rebuild_tensor_v3")
    fail("it is no plain tensor, but one that {} makes", quote(maker));

  const std::size_t usual = maker.ends_with('3') ? 7 : 6;
  if (arguments.size() > usual && !arguments[usual].entries().empty())
    fail("it is lazily conjugated or negated; resolve that before saving it");
  const std::string_view stored = dtype_in(arguments, usual == 7);
  if (stored != name(dtype) || arguments[2].counts() != shape) {
    fail("its archive has {} {}, and the metadata has {} {}", quote(stored),
         to_string(arguments[2].counts()), name(dtype), to_string(shape));
  }

  const Range storage = zip.find("data/" + std::string(arguments[0].arguments()[2].text()));
  const std::int64_t first = arguments[1].count();
  std::int64_t room = storage.size() / size_of(dtype) - first - 1;  // Elements after the first.
  Dims strides = arguments[3].counts();
  if (room < 0 || strides.size() != shape.size()) refuse();
  const Dims dense = dense_strides(shape);
  std::int64_t span = 1;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == 1) strides[d] = dense[d];
    if (shape[d] > 1 && strides[d] > room / (shape[d] - 1)) refuse();
    room -= strides[d] * (shape[d] - 1);
    span += strides[d] * (shape[d] - 1);
  }
  const std::int64_t start = storage.start + first * size_of(dtype);
  return {{start, start + span * size_of(dtype)}, strides == dense ? Dims() : strides};
}

State read_plain_value(const ReadBytes& read, Range archive) {
  return Pickle(Zip(read, archive).pickle()).root().to_state();
}

}  // namespace shardmesh::checkpoint::dcp
